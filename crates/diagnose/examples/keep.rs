//! Copies a recording, with the paths and names of the machine that made it replaced.
//!
//!     keep FROM TO OLD=NEW...

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use vramscope_ledger::Ledger;
use vramscope_recording::{Entry, Part, Readers, Record, Writer};
use vramscope_wire::Event;

fn replace(value: &mut Value, pairs: &[(&str, &str)]) {
    match value {
        Value::String(text) => pairs.iter().for_each(|(old, new)| *text = text.replace(old, new)),
        Value::Array(items) => items.iter_mut().for_each(|item| replace(item, pairs)),
        Value::Object(fields) => fields.values_mut().for_each(|field| replace(field, pairs)),
        _ => (),
    }
}

fn replaced<T: Serialize + DeserializeOwned>(item: &T, pairs: &[(&str, &str)]) -> T {
    let mut value = serde_json::to_value(item).unwrap();
    replace(&mut value, pairs);
    serde_json::from_value(value).unwrap()
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [from, to, pairs @ ..] = &arguments[..] else { panic!("usage: keep FROM TO OLD=NEW...") };
    let pairs: Vec<(&str, &str)> = pairs.iter().map(|pair| pair.rsplit_once('=').unwrap()).collect();
    let mut writer = Writer::create(Path::new(to), u64::MAX, Readers::Anyone).unwrap();
    let loaded = Ledger::replay_by(&Part::find(Path::new(from)).unwrap()[0], |_, entry| {
        let mut entry = entry.clone();
        match &mut entry {
            Entry::Record(_, record) => {
                *record = replaced(record, &pairs);
                if let Record::Job(job) = &mut **record {
                    (job.host, job.started_unix_micros) = ("host".into(), 0);
                }
            }
            Entry::Event(_, _, Event::Detail(detail)) => *detail = replaced(detail, &pairs),
            Entry::Event(..) => (),
        }
        writer.write(&entry).unwrap();
    });
    assert!(loaded.errors.is_empty(), "{:?}", loaded.errors);
    writer.finish().unwrap();
}
