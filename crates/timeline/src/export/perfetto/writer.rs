//! Tracks and their events, as packets.

use std::io::{self, Write};

use prost::Message;
use vramscope_report::printable;

use super::schema::{
    self, CounterDescriptor, DebugAnnotation, ProcessDescriptor, TrackDescriptor, TrackEvent,
};

#[derive(Clone, Copy)]
pub struct Track(u64);

/// It keeps the first error for [`Writer::finish`], so that a replay's callback need not return one.
pub struct Writer<W> {
    to: io::Result<W>,
    tracks: u64,
}

fn text(text: &str) -> Option<String> {
    Some(printable(text).into())
}

impl<W: Write> Writer<W> {
    pub fn new(to: W) -> Self {
        Writer { to: Ok(to), tracks: 0 }
    }

    pub fn finish(self) -> io::Result<()> {
        self.to?.flush()
    }

    /// A trace is its packets one after another, so each can be written as a trace of one.
    fn packet(&mut self, packet: schema::TracePacket) {
        let packet = Some(schema::TracePacket { trusted_packet_sequence_id: Some(1), ..packet });
        if let Ok(Err(error)) =
            self.to.as_mut().map(|to| to.write_all(&schema::Trace { packet }.encode_to_vec()))
        {
            self.to = Err(error);
        }
    }

    fn describe(&mut self, descriptor: TrackDescriptor) -> Track {
        self.tracks += 1;
        let track_descriptor = Some(TrackDescriptor { uuid: Some(self.tracks), ..descriptor });
        self.packet(schema::TracePacket { track_descriptor, ..Default::default() });
        Track(self.tracks)
    }

    pub fn process(&mut self, pid: u32, name: &str) -> Track {
        let process = Some(ProcessDescriptor { pid: Some(pid as i32), process_name: text(name) });
        self.describe(TrackDescriptor { process, ..Default::default() })
    }

    pub fn track(&mut self, parent: Option<Track>, name: &str) -> Track {
        self.describe(TrackDescriptor {
            name: text(name),
            parent_uuid: parent.map(|track| track.0),
            ..Default::default()
        })
    }

    /// A counter track, with its bytes at each of `times`.
    pub fn counter(&mut self, parent: Track, name: &str, times: &[u64], bytes: &[u64]) {
        let counter = Some(CounterDescriptor { unit: Some(schema::UNIT_SIZE_BYTES) });
        let track = self.describe(TrackDescriptor {
            name: text(name),
            parent_uuid: Some(parent.0),
            counter,
            ..Default::default()
        });
        let mut last = None;
        for (&nanos, &bytes) in
            times.iter().zip(bytes).filter(|&(_, bytes)| last.replace(bytes) != Some(bytes))
        {
            self.event(
                track,
                nanos,
                schema::COUNTER,
                TrackEvent { counter_value: Some(bytes as i64), ..Default::default() },
            );
        }
    }

    pub fn begin(&mut self, track: Track, nanos: u64, name: &str) {
        self.event(track, nanos, schema::SLICE_BEGIN, TrackEvent { name: text(name), ..Default::default() });
    }

    pub fn end(&mut self, track: Track, nanos: u64) {
        self.event(track, nanos, schema::SLICE_END, TrackEvent::default());
    }

    pub fn instant(&mut self, track: Track, nanos: u64, name: &str, details: &[(&str, Option<String>)]) {
        let annotation = |(name, value): &(&str, Option<String>)| {
            Some(DebugAnnotation { name: text(name), string_value: text(value.as_ref()?) })
        };
        let debug_annotations = details.iter().filter_map(annotation).collect();
        self.event(
            track,
            nanos,
            schema::INSTANT,
            TrackEvent { name: text(name), debug_annotations, ..Default::default() },
        );
    }

    fn event(&mut self, track: Track, nanos: u64, kind: i32, event: TrackEvent) {
        let track_event = Some(TrackEvent { r#type: Some(kind), track_uuid: Some(track.0), ..event });
        self.packet(schema::TracePacket { timestamp: Some(nanos), track_event, ..Default::default() });
    }
}
