//! Numbers and foreign text, spelled the same way everywhere.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// A size for people. It stays in MiB up to 10 GiB, to compare with nvidia-smi at a glance.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_units = |unit: u64| self.0 as f64 / unit as f64;
        f.pad(&match self.0 {
            bytes if bytes < KIB => format!("{bytes} B"),
            bytes if bytes < MIB => format!("{:.0} KiB", in_units(KIB)),
            bytes if bytes < 10 * MIB && bytes % MIB != 0 => format!("{:.1} MiB", in_units(MIB)),
            bytes if bytes < 10 * GIB => format!("{:.0} MiB", in_units(MIB)),
            _ => format!("{:.2} GiB", in_units(GIB)),
        })
    }
}

/// One unit for sizes that are read together, as in a column. It is the one that [`Bytes`] gives the largest.
#[derive(Clone, Copy, Debug)]
pub struct Unit {
    largest: u64,
}

impl Unit {
    pub fn for_largest(largest: u64) -> Unit {
        Unit { largest }
    }

    pub fn show(self, bytes: u64) -> String {
        match self.largest {
            largest if largest < 10 * MIB => Bytes(bytes).to_string(),
            largest if largest < 10 * GIB => format!("{:.0} MiB", bytes as f64 / MIB as f64),
            _ => format!("{:.2} GiB", bytes as f64 / GIB as f64),
        }
    }
}

/// Reads `200MiB`, `1.5 GB`, `24g` or a number of bytes. Every unit is a power of 1,024, as on a card's box.
impl FromStr for Bytes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Bytes, Self::Err> {
        const USAGE: &str = "give a size such as 200MiB (B, KiB, MiB, GiB or TiB)";
        let text = text.trim();
        let (number, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let unit = match unit.trim().to_lowercase().as_str() {
            "b" | "" => 1,
            "k" | "kb" | "kib" => KIB,
            "m" | "mb" | "mib" => MIB,
            "g" | "gb" | "gib" => GIB,
            "t" | "tb" | "tib" => KIB * GIB,
            _ => return Err(USAGE),
        };
        Ok(Bytes((number.parse::<f64>().or(Err(USAGE))? * unit as f64) as u64))
    }
}

/// A count with its thousands separated.
#[derive(Clone, Copy, Debug)]
pub struct Count(pub u64);

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.0.to_string();
        for position in (1..text.len()).rev().skip(2).step_by(3) {
            text.insert(position, ',');
        }
        f.pad(&text)
    }
}

/// Such as "rank 3", "ranks 0 and 2" or "nodes 0-3, 7 and 9". The numbers must be in order.
#[derive(Clone, Copy, Debug)]
pub struct Numbered<'a>(pub &'a str, pub &'a [u32]);

impl fmt::Display for Numbered<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const RUNS_SPELLED_OUT: usize = 8;
        let Numbered(noun, numbers) = *self;
        let mut runs = numbers.chunk_by(|one, next| one.checked_add(1) == Some(*next));
        let spell = |run: &[u32]| match run {
            [first, _, .., last] => vec![format!("{first}-{last}")],
            _ => run.iter().map(u32::to_string).collect(),
        };
        let mut items: Vec<String> = runs.by_ref().take(RUNS_SPELLED_OUT).flat_map(spell).collect();
        let rest = runs.flatten().count() as u64;
        items.extend((rest > 0).then(|| format!("{} more", Count(rest))));
        match items.pop() {
            None => write!(f, "no {noun}"),
            Some(only) if numbers.len() == 1 => write!(f, "{noun} {only}"),
            Some(run) if items.is_empty() => write!(f, "{noun}s {run}"),
            Some(last) => write!(f, "{noun}s {} and {last}", items.join(", ")),
        }
    }
}

/// Text from a job or a file, with everything that could steer a terminal spelled out.
pub fn printable(text: &str) -> Cow<'_, str> {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\t' => shown.push_str("    "),
            c if steers(c) => shown.extend(c.escape_default()),
            c => shown.push(c),
        }
    }
    Cow::Owned(shown)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers() {
        let sizes =
            [0, 4 * KIB, 2 * MIB, 2_831_155, 1040 * MIB, 24 * GIB].map(|size| Bytes(size).to_string());
        assert_eq!(sizes, ["0 B", "4 KiB", "2 MiB", "2.7 MiB", "1040 MiB", "24.00 GiB"]);
        let counts = [7, 999, 1000, 1_234_567].map(|count| Count(count).to_string());
        assert_eq!(counts, ["7", "999", "1,000", "1,234,567"]);
    }

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["1.5GiB", " 1.5 gb ", "1536M", "1610612736"] {
            assert_eq!(text.parse().map(|Bytes(bytes)| bytes), Ok(3 * GIB / 2), "{text}");
        }
        for text in ["", "GiB", "-1GiB", "nanGiB", "1.2.3MiB", "2 cards"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn runs_of_numbers() {
        let spell = |numbers: &[u32]| Numbered("rank", numbers).to_string();
        assert_eq!(
            [spell(&[3]), spell(&[0, 1]), spell(&[0, 1, 2])],
            ["rank 3", "ranks 0 and 1", "ranks 0-2"]
        );
        assert_eq!(spell(&[0, 1, 2, 3, 7, 9]), "ranks 0-3, 7 and 9");
        assert!(spell(&(0..99).step_by(2).collect::<Vec<_>>()).ends_with("12, 14 and 42 more"));
    }

    #[test]
    fn escape_codes_become_text() {
        assert_eq!(printable("é\x1b[2J\r\u{202e}"), r"é\u{1b}[2J\r\u{202e}");
    }
}
