//! The live screen. One thread samples and one reads keys, so the screen sleeps until either has news.

mod draw;
mod state;

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyEvent};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::state::{Action, State};
use crate::release::{self, Target};
use crate::{Observer, Snapshot};

const INTERVAL: Duration = Duration::from_secs(1);

enum News {
    Snapshot(Snapshot),
    Released(Vec<String>),
    Key(KeyEvent),
    Resized,
    Quit,
}

/// Takes over the terminal until the user quits, and restores it. Returns the process to attach to, if any.
pub fn run(colour: bool) -> io::Result<Option<u32>> {
    let (news, inbox) = mpsc::channel();
    let (releases, requests) = mpsc::channel();
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let mut terminal = ratatui::try_init()?;
    let (to_sampler, to_keyboard) = (news.clone(), news.clone());
    thread::spawn(move || sample(&requests, &to_sampler));
    thread::spawn(move || read_keys(&to_keyboard));
    thread::spawn(move || signals.forever().next().map(|_| news.send(News::Quit)));
    let shown = show(&mut terminal, colour, &inbox, &releases);
    let restored = terminal.show_cursor().and(ratatui::try_restore());
    // Its destructor reports a failure with `eprintln!`, which panics once the terminal has hung up.
    std::mem::forget(terminal);
    shown.and_then(|pid| restored.map(|()| pid))
}

fn show(
    terminal: &mut DefaultTerminal,
    colour: bool,
    inbox: &Receiver<News>,
    releases: &Sender<Target>,
) -> io::Result<Option<u32>> {
    let mut state = State::default();
    loop {
        terminal.draw(|frame| draw::screen(frame, &mut state, colour))?;
        match inbox.recv().unwrap_or(News::Quit) {
            News::Snapshot(snapshot) => state.update(snapshot),
            News::Released(lines) => state.show_outcome(lines),
            News::Resized => {}
            News::Quit => return Ok(None),
            News::Key(key) => match state.press(key) {
                Some(Action::Quit) => return Ok(None),
                Some(Action::Attach(pid)) => return Ok(Some(pid)),
                Some(Action::Release(target)) => releases.send(target).map_err(io::Error::other)?,
                None => {}
            },
        }
    }
}

fn sample(requests: &Receiver<Target>, news: &Sender<News>) -> Option<()> {
    let mut observer = Observer::default();
    loop {
        let next = Instant::now() + INTERVAL;
        news.send(News::Snapshot(observer.observe(INTERVAL / 2).0)).ok()?;
        match requests.recv_timeout(next.saturating_duration_since(Instant::now())) {
            Ok(target) => {
                let outcome = release::release(&mut observer, target);
                let lines = outcome.map_or_else(|error| vec![error.to_string()], |outcome| outcome.lines());
                news.send(News::Released(lines)).ok()?;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return None,
        }
    }
}

fn read_keys(news: &Sender<News>) -> Option<()> {
    loop {
        match event::read() {
            Ok(Event::Key(key)) => news.send(News::Key(key)).ok()?,
            Ok(Event::Resize(..)) => news.send(News::Resized).ok()?,
            Ok(_) => {}
            Err(_) => return news.send(News::Quit).ok(),
        }
    }
}
