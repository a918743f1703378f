//! gpustat: a line for each GPU, which ends with its processes. They have no PID unless `-p` was given.

use crate::text::lines::Excerpt;
use crate::text::smi::{MOST_ROWS, Smi, SmiGpu, SmiProcess, process_name};
use crate::text::{size, time};

pub(in crate::text) fn tables(excerpt: &Excerpt) -> Vec<Smi> {
    let (mut tables, mut seconds) = (Vec::<(usize, Smi)>::new(), None);
    for (index, line) in excerpt.unwrapped(|text| regex!(r"^\s*\[[0-9]+\] ").is_match(text)) {
        let Some((gpu, processes)) = row(&line) else { continue };
        let continues = |(_, table): &(_, Smi)| {
            table.gpus.len() < MOST_ROWS && table.gpus.last().is_some_and(|last| last.index < gpu.index)
        };
        if !tables.last().is_some_and(continues) {
            // Its heading has the host and the time.
            seconds = index.checked_sub(1).and_then(|above| time::find(&excerpt.lines[above].text));
            tables.push((index, Smi::default()));
        }
        let Some((_, table)) = tables.last_mut() else { continue };
        table.seconds = seconds.or(excerpt.lines[index].writer.seconds);
        table.gpus.push(gpu);
        if let Some(processes) = processes {
            table.processes.get_or_insert_default().extend(processes);
        }
    }
    tables.into_iter().filter(|(start, _)| excerpt.own.contains(start)).map(|(_, table)| table).collect()
}

fn row(line: &str) -> Option<(SmiGpu, Option<Vec<SmiProcess>>)> {
    let shape = regex!(
        r"^\s*\[([0-9]+)\] +([^|]{0,80}?) *\|([^|]*)\| *([0-9]+|\?\?) */ *([0-9]+|\?\?) *MB *(?:\|(.*))?$"
    );
    let found = shape.captures(line)?;
    let (index, megabytes) = (found[1].parse().ok()?, |number: &str| size::amount(&format!("{number}MiB")));
    // The temperature and the fan come before the load, and the coders and the power after it.
    let loads = regex!(r"([0-9]+) ?%").captures_iter(found[3].split('(').next()?);
    let gpu = SmiGpu {
        index,
        name: Some(found[2].to_owned()).filter(|name| !name.is_empty()),
        used: megabytes(&found[4]),
        total: megabytes(&found[5]),
        utilisation: loads.last().and_then(|load| load[1].parse().ok()),
        ..SmiGpu::default()
    };
    // user:command/pid(123M), of which any of the first three may be left out.
    let process = |found: regex::Captures| {
        let name = found[1].rsplit(':').next().and_then(process_name);
        SmiProcess {
            gpu: Some(index),
            card: None,
            pid: found.get(2).and_then(|pid| pid.as_str().parse().ok()),
            computes: !matches!(name.as_deref(), Some("Xorg" | "gnome-shell" | "gdm")),
            name: name.or_else(|| Some("process".into())),
            bytes: megabytes(&found[3]),
        }
    };
    let listed = |list: regex::Match| {
        // It prints this for a process that NVML lists, and that is gone or cannot be seen.
        if list.as_str().trim() == "(null)" {
            return vec![SmiProcess { gpu: Some(index), computes: true, ..SmiProcess::default() }];
        }
        regex!(r"([^ (]*?)(?:/([0-9]+))?\(([0-9]+|\?)M\)")
            .captures_iter(list.as_str())
            .take(MOST_ROWS)
            .map(process)
            .collect()
    };
    Some((gpu, found.get(6).map(listed)))
}
