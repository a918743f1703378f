//! Sets an argument of a trainer: of `TrainingArguments`, of one of TRL's configs, or of Lightning's `Trainer`.

use vramscope_libraries::{Setting, lightning, transformers};
use vramscope_source::{Call, Change, Form};

use super::setting::{Origin, Scale};
use super::{Editor, only};

#[derive(Clone, Copy)]
pub enum Value<'v> {
    Number(u64),
    On,
    Text(&'v str),
}

impl Value<'_> {
    fn in_python(self) -> String {
        if matches!(self, Value::On) { "True".into() } else { self.in_settings() }
    }

    fn in_settings(self) -> String {
        match self {
            Value::Text(text) => format!("\"{text}\""),
            _ => self.in_command(),
        }
    }

    fn in_command(self) -> String {
        match self {
            Value::Number(number) => number.to_string(),
            Value::On => "true".into(),
            Value::Text(text) => text.into(),
        }
    }
}

impl<'e> Editor<'e, '_> {
    pub(super) fn is_under_transformers(&self) -> bool {
        self.job.trainer == Some(&transformers::LIBRARY)
    }

    pub(super) fn is_under_lightning(&self) -> bool {
        self.job.trainer == Some(&lightning::LIBRARY)
    }

    /// The call that takes the trainer's arguments. A job that parses them from its command has none.
    pub(super) fn trainer_call(&self) -> Option<Call<'e>> {
        if self.is_under_lightning() {
            return only(self.calls("Trainer"));
        }
        let calls = self.project.modules().flat_map(|source| source.root().inwards()).filter_map(|node| {
            match node.form() {
                Form::Call(call) if call.node == node => Some(call),
                _ => None,
            }
        });
        only(calls.filter(|call| {
            call.name().is_some_and(|name| name.ends_with("TrainingArguments") || self.is_trls(*call))
        }))
    }

    pub(super) fn is_trls(&self, call: Call) -> bool {
        call.name().is_some_and(|name| {
            name.ends_with("Config") && name != "ModelConfig" && call.node.source.takes_from("trl", name)
        })
    }

    /// Scales an argument whose value was recorded. One that the job leaves at its default is added.
    pub(super) fn scale_argument(&mut self, name: &str, value: u64, scale: Scale) -> Option<()> {
        match self.trainer_call().and_then(|call| call.keyword(name)) {
            Some(site) => self.scale(site, Some(value), scale),
            None => self.set_argument(name, Value::Number(scale.of(value))),
        }
    }

    pub(super) fn set_argument(&mut self, name: &str, value: Value) -> Option<()> {
        let call = self.trainer_call();
        if let Some(site) = call.and_then(|call| call.keyword(name)) {
            return self.replace(site, value.in_python());
        }
        if call.is_none_or(Call::unpacks_keywords) && self.set_where_given(name, value).is_some() {
            return Some(());
        }
        match call {
            Some(call) => {
                let neighbour = self.job.trainer?.setting(Setting::TrainBatch);
                self.take(call.node, call.add_arguments(neighbour, &format!("{name}={}", value.in_python())))
            }
            None if self.is_under_transformers() => self.add_where_others_are(name, value),
            None => None,
        }
    }

    fn set_where_given(&mut self, name: &str, value: Value) -> Option<()> {
        if let Some((origin, _)) = self.flag(name) {
            return self.write(origin, &value.in_command());
        }
        if let Some((origin, _)) = only(self.lines(name)) {
            return self.write(origin, &value.in_settings());
        }
        let site = only(self.project.modules().flat_map(|source| source.values_of(name)))?;
        self.replace(site, value.in_python())
    }

    fn add_where_others_are(&mut self, name: &str, value: Value) -> Option<()> {
        let neighbours =
            [self.job.trainer?.setting(Setting::TrainBatch)?, transformers::names::OUTPUT_FOLDER];
        if neighbours.iter().any(|key| self.flag(key).is_some()) {
            self.command.extend([format!("--{name}"), value.in_command()]);
            return Some(());
        }
        let (neighbour, (Origin::Settings(index, bytes), _)) =
            neighbours.into_iter().find_map(|key| Some((key, only(self.lines(key))?)))?
        else {
            return None;
        };
        let (_, file, source) = self.project.settings().find(|&(known, ..)| known == index)?;
        // The new setting is written as its neighbour is, and just before it.
        let before = &source.text()[..bytes.start];
        let key = before.rfind(neighbour)?;
        let start = before[..key].trim_end_matches(['-', '"', '\'']).len();
        let indentation = &before[before[..start].rfind('\n').map_or(0, |at| at + 1)..start];
        let setting = before[start..].replacen(neighbour, name, 1) + &value.in_settings();
        let gap = match (file.rsplit('.').next()?, indentation.trim().is_empty()) {
            ("sh", _) => " ".to_owned(),
            ("json", true) => format!(",{}{indentation}", source.line_end()),
            (_, true) => format!("{}{indentation}", source.line_end()),
            (_, false) => ", ".to_owned(),
        };
        self.changes.push((index, Change::insert(start, setting + &gap)));
        Some(())
    }
}
