//! What the screen shows, and how keys change that.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use vramscope_report::Device;

use crate::Snapshot;
use crate::release::Target;
use crate::view::history::History;
use crate::view::listing::Subject;
use crate::view::tree::Order;

#[derive(Default)]
pub(super) struct State {
    /// `None` until the first has been taken.
    pub snapshot: Option<Snapshot>,
    pub history: History,
    pub order: Order,
    pub view: View,
    pub prompt: Prompt,
    /// The listing as last drawn, and the selected line of it.
    pub subjects: Vec<Subject>,
    pub cursor: usize,
    /// The first line in view, in the listing and on any other page.
    pub listing_top: usize,
    pub page_top: usize,
    pub height: usize,
}

#[derive(Default)]
pub(super) enum View {
    #[default]
    Listing,
    Detail(Subject),
    Outcome(Vec<String>),
    Help,
}

#[derive(Clone, Copy, Default)]
pub(super) enum Prompt {
    #[default]
    None,
    Confirm(Target),
    ConfirmAttach(u32),
    Releasing(Target),
}

#[derive(Debug, PartialEq)]
pub(super) enum Action {
    Quit,
    Release(Target),
    Attach(u32),
}

impl State {
    pub fn update(&mut self, snapshot: Snapshot) {
        self.history.add(&snapshot);
        self.snapshot = Some(snapshot);
    }

    pub fn show_outcome(&mut self, lines: Vec<String>) {
        self.prompt = Prompt::None;
        self.open(View::Outcome(lines));
    }

    /// The cursor follows its process as the listing changes around it.
    pub fn set_subjects(&mut self, subjects: Vec<Subject>) {
        let moved = subjects.iter().position(|&subject| Some(subject) == self.selected());
        self.cursor = moved.unwrap_or(self.cursor.min(subjects.len().saturating_sub(1)));
        self.subjects = subjects;
    }

    pub fn selected(&self) -> Option<Subject> {
        self.subjects.get(self.cursor).copied()
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Action> {
        if key.modifiers.contains(KeyModifiers::CONTROL) {
            return (key.code == KeyCode::Char('c')).then_some(Action::Quit);
        }
        if let Prompt::Confirm(target) = self.prompt {
            let agreed = matches!(key.code, KeyCode::Char('y' | 'Y'));
            self.prompt = if agreed { Prompt::Releasing(target) } else { Prompt::None };
            return agreed.then_some(Action::Release(target));
        }
        if let Prompt::ConfirmAttach(pid) = self.prompt {
            self.prompt = Prompt::None;
            return matches!(key.code, KeyCode::Char('y' | 'Y')).then_some(Action::Attach(pid));
        }
        let is_listing = matches!(self.view, View::Listing);
        match key.code {
            KeyCode::Char('q') => return Some(Action::Quit),
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::PageUp => self.step(-(self.height as isize)),
            KeyCode::PageDown | KeyCode::Char(' ') => self.step(self.height as isize),
            KeyCode::Home | KeyCode::Char('g') => self.step(isize::MIN),
            KeyCode::End | KeyCode::Char('G') => self.step(isize::MAX),
            KeyCode::Enter | KeyCode::Right if is_listing => self.open(View::Detail(self.selected()?)),
            KeyCode::Enter | KeyCode::Esc | KeyCode::Left | KeyCode::Backspace => self.open(View::Listing),
            KeyCode::Char('s') => self.order = self.order.next(),
            KeyCode::Char('?' | 'h') => self.open(View::Help),
            KeyCode::Char('r') if matches!(self.prompt, Prompt::None) => {
                self.prompt = Prompt::Confirm(self.target()?)
            }
            KeyCode::Char('a') if matches!(self.prompt, Prompt::None) => {
                if let Target::Pid(pid) = self.target()? {
                    self.prompt = Prompt::ConfirmAttach(pid);
                }
            }
            _ => {}
        }
        None
    }

    fn target(&self) -> Option<Target> {
        let subject = match self.view {
            View::Listing => self.selected()?,
            View::Detail(subject) => subject,
            View::Outcome(_) | View::Help => return None,
        };
        match subject {
            Subject::Gpu(Device::Gpu(index)) => Some(Target::Gpu(index)),
            Subject::Process(_, pid) => Some(Target::Pid(pid)),
            _ => None,
        }
    }

    fn open(&mut self, view: View) {
        (self.view, self.page_top) = (view, 0);
    }

    fn step(&mut self, lines: isize) {
        match self.view {
            View::Listing => {
                self.cursor =
                    self.cursor.saturating_add_signed(lines).min(self.subjects.len().saturating_sub(1));
            }
            _ => self.page_top = self.page_top.saturating_add_signed(lines),
        }
    }
}
