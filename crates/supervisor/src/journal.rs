//! Everything that the supervisor learns goes through here, to the ledger and to disk alike. So a
//! later `report` says exactly what `run` said.

use std::io;
use std::time::{Duration, Instant, UNIX_EPOCH};

use vramscope_ledger::{Folding, Ledger};
use vramscope_recording::{Entry, Job, Record, Time, Writer};
use vramscope_wire::driver::Driver;
use vramscope_wire::{Detail, Event};

use crate::destination::Unwritable;
use crate::operators::Operators;
use crate::say;
use crate::sources::Sources;
use crate::symbols::Symbols;

const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
/// So many entries go to the ledger and then to the writer, which finds them still in the nearest cache.
const BATCH: usize = 512;

pub struct Journal {
    /// Its statistics by line and its live blocks may lag. [`Journal::whole_ledger`] has those.
    pub ledger: Ledger,
    folding: Option<Folding>,
    pub sources: Sources,
    /// The start of the job, on the clock that stamps events.
    pub start: u64,
    writer: Option<Writer>,
    /// A writer that has stopped at its cap, where the final state alone may still fit.
    stopped: Option<Writer>,
    /// A whole checkpoint has not fitted under the cap, so the later ones are lean.
    is_short_of_room: bool,
    flushed: Instant,
    symbols: Symbols,
    operators: Operators,
}

impl Journal {
    pub fn new(job: Job, start: u64, writer: Option<Result<Writer, Unwritable>>) -> Journal {
        let (ledger, symbols, operators) = Default::default();
        let sources = Sources::new(UNIX_EPOCH + Duration::from_micros(job.started_unix_micros));
        let mut journal = Journal {
            ledger,
            folding: vramscope_wire::takes_short_path().then(Folding::default),
            sources,
            start,
            writer: None,
            stopped: None,
            is_short_of_room: false,
            flushed: Instant::now(),
            symbols,
            operators,
        };
        match writer {
            Some(Ok(writer)) => journal.writer = Some(writer),
            Some(Err(Unwritable(reason))) => journal.lose_disk(&reason),
            None => (),
        }
        journal.record(Record::Job(job));
        journal.write(Writer::flush);
        journal
    }

    pub fn whole_ledger(&mut self) -> &Ledger {
        if let Some(folding) = &mut self.folding {
            folding.catch_up(&mut self.ledger);
        }
        &self.ledger
    }

    /// Whether [`Journal::whole_ledger`] would interrupt the folding of repeated steps.
    pub fn is_folding(&self) -> bool {
        self.folding.as_ref().is_some_and(Folding::is_folding)
    }

    pub fn time(&self, nanos: u64) -> Time {
        Time::from_nanos(nanos.saturating_sub(self.start))
    }

    pub fn record(&mut self, record: Record) {
        if let Record::Exit(id) = &record {
            self.sources.forget(*id);
        }
        self.add(&[Entry::record(self.time(vramscope_wire::now()), record)]);
    }

    pub fn notice(&mut self, notice: String) {
        if !self.ledger.notices.contains(&notice) {
            self.record(Record::Notice(notice));
        }
    }

    /// Only the last of these may be a detail.
    pub fn events(&mut self, run: &mut [Entry]) {
        match run {
            [tensors @ .., last @ Entry::Event(_, _, Event::Detail(_))] => {
                tensors.chunks(BATCH).for_each(|batch| self.add(batch));
                self.enrich(last);
                self.add(std::slice::from_ref(last));
            }
            tensors => tensors.chunks(BATCH).for_each(|batch| self.add(batch)),
        }
    }

    fn add(&mut self, entries: &[Entry]) {
        match &mut self.folding {
            Some(folding) => folding.apply(&mut self.ledger, entries),
            None => self.ledger.apply_all(entries),
        }
        self.write(|writer| writer.write_all(entries));
        if self.writer.as_ref().is_some_and(Writer::segment_is_full) {
            self.start_segment();
        }
    }

    #[cold]
    fn start_segment(&mut self) {
        self.whole_ledger();
        let Some(writer) = &mut self.writer else { return };
        let whole = (!self.is_short_of_room).then(|| writer.start_segment(&self.ledger.checkpoint()));
        let whole = whole.filter(|result| !matches!(result, Err(error) if error.kind() == Writer::FULL));
        self.is_short_of_room = whole.is_none();
        if let Err(error) = whole.unwrap_or_else(|| writer.start_segment(&self.ledger.lean_checkpoint())) {
            self.stop(&error);
        }
    }

    /// Adds what will be gone, or different, by the time that someone reads the recording.
    fn enrich(&mut self, entry: &mut Entry) {
        let &mut Entry::Event(time, process, Event::Detail(ref mut detail)) = entry else { return };
        let records = match &mut **detail {
            Detail::Driver(Driver::Context { native, .. }) => return self.symbols.resolve(native),
            Detail::Oom(oom) => return self.symbols.resolve(&mut oom.native),
            Detail::Operator(operator) => return self.operators.resolve(operator),
            Detail::Function(function) => {
                let pid = self.ledger.processes.get(process as usize).and_then(|process| process.about.pid);
                pid.map_or(Vec::new(), |pid| self.sources.for_function(process, pid, function))
            }
            Detail::Census(census) => {
                let pid = self.ledger.processes.get(process as usize).and_then(|process| process.about.pid);
                let files = census.users_modules.iter().filter_map(|(_, file)| Some((pid?, file)));
                files.filter_map(|(pid, file)| self.sources.for_module(process, pid, file)).collect()
            }
            Detail::Frame(frame) => Vec::from_iter(self.sources.for_frame(process, frame)),
            _ => return,
        };
        for record in records {
            self.add(&[Entry::record(time, record)]);
        }
    }

    pub fn flush_if_due(&mut self) {
        if self.flushed.elapsed() >= FLUSH_INTERVAL {
            self.flushed = Instant::now();
            self.write(Writer::flush);
        }
    }

    pub fn finish(mut self) -> Ledger {
        self.whole_ledger();
        self.write(Writer::finish);
        if let Some(stopped) = self.stopped {
            // If this does not fit either, the recording keeps its beginning and the reason why it stops.
            let _ = stopped.replace_with(&self.ledger.checkpoint());
        }
        self.ledger
    }

    fn write(&mut self, action: impl FnOnce(&mut Writer) -> io::Result<()>) {
        if let Some(Err(error)) = self.writer.as_mut().map(action) {
            self.stop(&error);
        }
    }

    #[cold]
    fn stop(&mut self, error: &io::Error) {
        let now = self.ledger.now;
        let reason =
            |cause: &dyn std::fmt::Display| format!("the recording stops at {:.1} s: {cause}", now.seconds());
        if error.kind() != Writer::FULL {
            return self.lose_disk(&reason(error));
        }
        // Two checkpoints must fit at once, and they are never larger than this before compression.
        let enough = (3 * self.whole_ledger().checkpoint().len()).div_ceil(1 << 20) + 1;
        let reason =
            reason(&format_args!("--max-size is too small for this job, so give it {enough} MiB or more"));
        self.stopped = self.writer.take();
        let last = Entry::record(now, Record::Gap(reason.clone()));
        self.stopped.take_if(|writer| writer.stop(&last).is_err());
        self.lose_disk(&reason);
    }

    fn lose_disk(&mut self, reason: &str) {
        self.writer = None;
        say(format_args!("{reason}; the job goes on, and will get its verdict"));
        self.ledger.notice(reason);
    }
}
