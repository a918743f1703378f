//! Paints the state: a body that scrolls, a line of explanation, and a line of keys.

use ratatui::Frame;
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use vramscope_report::{Bytes, Finding, Severity, printable};

use super::state::{Prompt, State, View};
use crate::Snapshot;
use crate::view::listing::{Entry, Layout, Subject};
use crate::view::{HIDDEN_MEANING, detail, hanging};

const HINT_HEIGHT: usize = 2;
const HELP: &str = "\
Keys
  Up, Down, PgUp, PgDn, Home, End   move (also k, j, g, G)
  Enter                             open the selected line; Esc goes back
  s                                 sort by memory, growth, pid or user
  a                                 attach to the selected process, and diagnose
  r                                 release the selected process or GPU
  q                                 quit

Columns, in MiB
  MiB       what the driver charges to the process, as nvidia-smi shows it
  1 MIN     its change over the last minute
  TENSORS   live tensors (this and the rest need `vramscope run`)
  CACHE     reserved by PyTorch but idle: the most that `r` can return
  CONTEXT, LIBS, IPC and UNKNOWN appear from 120 columns, and under Enter.

Beside each GPU's bar is its history, one second to a cell.";

pub(super) fn screen(frame: &mut Frame, state: &mut State, colour: bool) {
    let (width, height) = (usize::from(frame.area().width), usize::from(frame.area().height));
    state.height = height.saturating_sub(1);
    let mut lines = match (&state.view, &state.snapshot) {
        (_, None) => vec!["Reading the GPUs...".into()],
        (View::Listing, _) => listing(state, width),
        (View::Detail(subject), Some(snapshot)) => page(&detail::page(snapshot, *subject), state, width),
        (View::Outcome(lines), _) => page(&lines.clone(), state, width),
        (View::Help, _) => page(&HELP.lines().map(str::to_owned).collect::<Vec<_>>(), state, width),
    };
    lines.resize(height.saturating_sub(1), Line::default());
    lines.push(format!("{:width$}", keys(state)).reversed().into());
    frame.render_widget(Paragraph::new(lines), frame.area());
    if !colour {
        for cell in &mut frame.buffer_mut().content {
            cell.set_fg(Color::Reset);
        }
    }
}

fn listing(state: &mut State, width: usize) -> Vec<Line<'static>> {
    let Some(snapshot) = &state.snapshot else { return Vec::new() };
    let layout = Layout::new(snapshot, width.saturating_sub(1), state.order, Some(&state.history));
    let (mut header, mut entries) = (layout.header(), layout.entries());
    entries.extend(snapshot.findings.iter().enumerate().map(finding_entry));
    state.set_subjects(entries.iter().map(|entry| entry.subject).collect());

    state.height = state.height.saturating_sub(1 + HINT_HEIGHT).max(1);
    let latest_top = state.cursor.min(entries.len().saturating_sub(state.height));
    state.listing_top =
        state.listing_top.min(latest_top).max((state.cursor + 1).saturating_sub(state.height));
    header.spans.insert(0, " ".into());
    let mut lines = vec![header];
    for (index, Entry { mut line, .. }) in
        entries.into_iter().enumerate().skip(state.listing_top).take(state.height)
    {
        let is_selected = index == state.cursor;
        line.spans.insert(0, if is_selected { ">".bold() } else { " ".into() });
        lines.push(if is_selected { line.underlined() } else { line });
    }
    lines.resize(1 + state.height, Line::default());
    let hint = state.snapshot.as_ref().map_or(String::new(), |snapshot| hint(snapshot, state.selected()));
    lines.extend(wrap(&hint, width).into_iter().take(HINT_HEIGHT));
    lines
}

fn finding_entry((index, finding): (usize, &Finding)) -> Entry {
    let colour = match finding.severity {
        Severity::Error => Color::Red,
        Severity::Warning => Color::Yellow,
        Severity::Note => Color::Cyan,
    };
    let tag = format!("{}[{}]", finding.severity, finding.kind).fg(colour).bold();
    let line = Line::from(vec![tag, format!(": {}", printable(&finding.summary)).into()]);
    Entry { subject: Subject::Finding(index), line }
}

/// Explains the selected line; failing that, says what could not be seen or what is wrong out of view.
fn hint(snapshot: &Snapshot, selected: Option<Subject>) -> String {
    let about_selected = match selected {
        Some(Subject::Hidden(_)) => Some(HIDDEN_MEANING.to_owned()),
        Some(Subject::Finding(index)) => {
            snapshot.findings[index].fix.as_ref().map(|fix| format!("fix: {fix}"))
        }
        Some(Subject::Process(device, pid)) => {
            let process = snapshot.uses_of(pid).find(|(gpu, _)| gpu.device == device);
            let mark = process.and_then(|(_, process)| process.marks.first());
            let mut own = snapshot
                .findings
                .iter()
                .filter(|found| found.device == Some(device) && found.pids.contains(&pid));
            mark.map(|mark| mark.meaning().to_owned()).or_else(|| own.next().map(growth_or_summary))
        }
        Some(Subject::Gpu(_) | Subject::Instance(..)) | None => None,
    };
    let notices = || Some(snapshot.notices.join("; ")).filter(|notices| !notices.is_empty());
    let worst = || snapshot.findings.iter().find(|finding| finding.is_alarm()).map(growth_or_summary);
    about_selected.or_else(notices).or_else(worst).unwrap_or_default()
}

fn growth_or_summary(finding: &Finding) -> String {
    match finding.growth.as_ref().and_then(|growth| growth.bytes_per_second) {
        Some(rate) => format!("+{}/s: {}", Bytes(rate as u64), finding.summary),
        None => finding.summary.clone(),
    }
}

fn page(text: &[String], state: &mut State, width: usize) -> Vec<Line<'static>> {
    let mut lines: Vec<_> = text.iter().flat_map(|line| wrap(line, width)).collect();
    if let Some(title) = lines.first_mut() {
        title.style = title.style.bold();
    }
    state.page_top = state.page_top.min(lines.len().saturating_sub(state.height));
    lines.split_off(state.page_top)
}

fn wrap(text: &str, width: usize) -> Vec<Line<'static>> {
    let text = printable(text);
    let indent = &text[..(text.len() - text.trim_start_matches(' ').len()).min(width / 4)];
    textwrap::wrap(&text, hanging(width.max(1), indent))
        .into_iter()
        .map(|line| line.into_owned().into())
        .collect()
}

fn keys(state: &State) -> String {
    match (state.prompt, &state.view) {
        (Prompt::Confirm(target), _) => {
            format!(" Release the idle memory of {target}? Live tensors stay. [y/N]")
        }
        (Prompt::ConfirmAttach(pid), _) => {
            format!(" Leave this screen, and watch pid {pid}? It keeps running. [y/N]")
        }
        (Prompt::Releasing(target), _) => format!(" Releasing the idle memory of {target}..."),
        (Prompt::None, View::Listing) => {
            let place = format!("{}/{}", state.subjects.len().min(state.cursor + 1), state.subjects.len());
            format!(
                " q quit  Enter details  a attach  r release  s sort: {:6}  ? help  {place}",
                state.order.label()
            )
        }
        (Prompt::None, View::Detail(_)) => " q quit  Esc back  a attach  r release  Up/Down scroll".into(),
        (Prompt::None, _) => " q quit  Esc back  Up/Down scroll".into(),
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use ratatui::crossterm::event::KeyCode;
    use vramscope_report::MIB;

    use super::super::state::Action;
    use super::*;
    use crate::fixtures::busy_machine;
    use crate::release::Target;

    /// After ten seconds in which the last process of GPU 0 has grown.
    fn watched() -> State {
        let mut state = State::default();
        for second in (0..10).rev() {
            let mut snapshot = busy_machine();
            let gpu = &mut snapshot.devices[0];
            *gpu.used_bytes.as_mut().unwrap() -= second * 1000 * MIB;
            *gpu.processes.last_mut().unwrap().bytes.as_mut().unwrap() -= second * 10 * MIB;
            state.update(snapshot);
        }
        state
    }

    fn paint(state: &mut State, width: u16, height: u16) -> TestBackend {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen(frame, state, false)).unwrap();
        terminal.backend().clone()
    }

    fn press(state: &mut State, keys: &str) -> Option<Action> {
        let codes = keys.chars().map(|key| if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) });
        codes.fold(None, |_, code| {
            paint(state, 80, 24);
            state.press(code.into())
        })
    }

    #[test]
    fn pages() {
        for (name, keys, width) in [
            ("listing", "jjj", 80),
            ("wide_by_growth", "s", 130),
            ("process", "jj\n", 80),
            ("gpu", "\n", 80),
            ("help", "?", 80),
        ] {
            let mut state = watched();
            press(&mut state, keys);
            let painted = paint(&mut state, width, 24);
            assert!(painted.buffer().content.iter().all(|cell| cell.fg == Color::Reset));
            insta::assert_snapshot!(name, painted);
        }
    }

    #[test]
    fn the_cursor_stays_in_view_and_no_size_is_too_small() {
        let mut state = watched();
        for keys in ["G", "\n", "G", "\n", "g", "jjjjj"] {
            press(&mut state, keys);
            for (width, height) in [(1, 0), (1, 1), (7, 3), (40, 6), (300, 90)] {
                let text = paint(&mut state, width, height).to_string();
                assert!(height < 3 || !matches!(state.view, View::Listing) || text.contains("\">"), "{text}");
            }
        }
    }

    #[test]
    fn release_asks_first_and_keeps_its_target_when_the_listing_moves() {
        let mut state = watched();
        assert_eq!(press(&mut state, "rn"), None);
        assert_eq!(press(&mut state, "jjr"), None);
        state.update(Snapshot::default());
        assert_eq!(press(&mut state, "y"), Some(Action::Release(Target::Pid(4021))));
    }

    #[test]
    fn attach_asks_first_and_only_of_a_process() {
        let mut state = watched();
        assert_eq!(press(&mut state, "ay"), None);
        assert_eq!(press(&mut state, "jjan"), None);
        assert_eq!(press(&mut state, "ay"), Some(Action::Attach(4021)));
    }
}
