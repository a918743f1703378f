//! The only writer of terminal text, so that nothing reaches it unescaped.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use annotate_snippets::{Group, Renderer};

use crate::{Location, Severity, printable};

const WIDTH: usize = 110;
const WIDEST_SOURCE: usize = 160;

#[derive(Clone, Debug, Default)]
pub struct Style {
    pub colour: bool,
    /// Files below this folder are named relative to it.
    pub folder: Option<PathBuf>,
}

impl Style {
    /// A file's name within its package, or below the folder.
    pub fn shorten<'a>(&self, file: &'a str) -> &'a str {
        let below = |folder: &PathBuf| Path::new(file).strip_prefix(folder).ok()?.to_str();
        let installed =
            ["/site-packages/", "/dist-packages/"].iter().find_map(|folder| file.rsplit_once(folder));
        installed.map(|(_, within)| within).or_else(|| self.folder.as_ref().and_then(below)).unwrap_or(file)
    }
}

pub(crate) struct Writer<'a> {
    style: &'a Style,
    text: String,
}

impl<'a> Writer<'a> {
    pub fn new(style: &'a Style) -> Self {
        Writer { style, text: String::new() }
    }

    pub fn finish(self) -> String {
        self.text
    }

    pub fn blank(&mut self) {
        self.text.push('\n');
    }

    pub fn line(&mut self, text: &str) {
        self.text.push_str(printable(text).trim_end());
        self.blank();
    }

    /// Lines that annotate-snippets lays out, from text that has been made [`printable`]. It gives every place a
    /// column, so that is taken off again for the `columnless` ones.
    pub fn snippets(&mut self, groups: &[Group], columnless: &[String]) {
        let renderer = if self.style.colour { Renderer::styled() } else { Renderer::plain() };
        let rendered = renderer.term_width(WIDEST_SOURCE).render(groups);
        // The first group ends with an empty margin, and the next begins with one.
        let mut lines: Vec<&str> = rendered.lines().collect();
        lines.dedup();
        for line in lines {
            let is_columnless = |rest: &&str| columnless.iter().any(|place| rest.ends_with(place));
            self.text.extend([line.strip_suffix(":1").filter(is_columnless).unwrap_or(line), "\n"]);
        }
    }

    pub fn shorten<'f>(&self, file: &'f str) -> Cow<'f, str> {
        printable(self.style.shorten(file))
    }

    pub fn strong(&mut self, text: &str) {
        self.painted("1", text);
        self.blank();
    }

    pub fn headline(&mut self, severity: Severity, tag: &str, summary: &str) {
        let colour = match severity {
            Severity::Error => "1;31",
            Severity::Warning => "1;33",
            Severity::Note => "1;36",
        };
        self.painted(colour, tag);
        self.strong(&format!(": {summary}"));
    }

    /// Wraps `text` under a hanging `lead`.
    pub fn paragraph(&mut self, lead: &str, text: &str) {
        let mut line = lead.to_owned();
        for (index, word) in text.split(' ').enumerate() {
            if index > 0 && line.chars().count() + word.chars().count() > WIDTH {
                self.line(&line);
                line = " ".repeat(lead.len());
            }
            line.push_str(word);
            line.push(' ');
        }
        self.line(&line);
    }

    /// Columns of figures are aligned right, and the others left.
    pub fn table(&mut self, indent: usize, header: &[String], rows: &[Vec<String>]) {
        let all = || (!header.is_empty()).then_some(header).into_iter().chain(rows.iter().map(Vec::as_slice));
        let is_figure =
            |cell: &String| cell.chars().next().is_none_or(|c| c.is_ascii_digit() || matches!(c, '-' | '+'));
        let columns: Vec<(usize, bool)> = (0..all().map(<[_]>::len).max().unwrap_or(0))
            .map(|column| {
                let widths =
                    all().filter_map(|row| row.get(column)).map(|cell| printable(cell).chars().count());
                (widths.max().unwrap_or(0), rows.iter().filter_map(|row| row.get(column)).all(is_figure))
            })
            .collect();
        for row in all() {
            let cells = row.iter().zip(&columns).map(|(cell, &(width, figures))| match printable(cell) {
                cell if figures => format!("{cell:>width$}"),
                cell => format!("{cell:width$}"),
            });
            self.line(&format!("{:indent$}{}", "", cells.collect::<Vec<_>>().join("  ")));
        }
    }

    pub fn place(&self, location: &Location) -> String {
        format!("{}:{}", self.style.shorten(&location.file), location.line)
    }

    fn painted(&mut self, code: &str, text: &str) {
        let text = printable(text);
        match self.style.colour {
            true => self.text.push_str(&format!("\x1b[{code}m{text}\x1b[0m")),
            false => self.text.push_str(&text),
        }
    }
}
