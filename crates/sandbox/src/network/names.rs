//! Names that a job must be able to look up with no name server and no directory service.

use std::fs;
use std::path::Path;

use uzers::os::unix::UserExt;

/// The files that lack this host, user or group, each with the text that has it too.
pub fn local_names() -> Vec<(&'static str, String)> {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let short_host = host.split('.').next().unwrap_or_default();
    let user = uzers::get_user_by_uid(uzers::get_current_uid()).map(|user| {
        let (name, home, shell) = (user.name().display(), user.home_dir().display(), user.shell().display());
        (name.to_string(), format!("{name}:x:{}:{}::{home}:{shell}", user.uid(), user.primary_group_id()))
    });
    let group = uzers::get_group_by_gid(uzers::get_current_gid()).map(|group| {
        (group.name().display().to_string(), format!("{}:x:{}:", group.name().display(), group.gid()))
    });
    let hosts = Some((host.clone(), format!("127.0.0.1 {host} {short_host}")));
    [("/etc/hosts", hosts), ("/etc/passwd", user), ("/etc/group", group)]
        .into_iter()
        .filter_map(|(file, entry)| Some((file, with_entry(file.as_ref(), entry?)?)))
        .collect()
}

fn with_entry(file: &Path, (name, line): (String, String)) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let has_name = |line: &str| {
        let entry = line.split('#').next().unwrap_or_default();
        entry.split(':').next() == Some(&name) || entry.split_whitespace().any(|word| word == name)
    };
    (!text.lines().any(has_name)).then(|| format!("{}\n{line}\n", text.trim_end()))
}

/// The host that a DNS query asks about.
pub fn queried_host(query: &[u8]) -> Option<String> {
    const HEADER_BYTES: usize = 12;
    let (mut rest, mut labels) = (query.get(HEADER_BYTES..)?, Vec::new());
    while let (&length @ 1.., after) = rest.split_first()? {
        let (label, after) = after.split_at_checked(length.into())?;
        labels.push(String::from_utf8_lossy(label));
        rest = after;
    }
    Some(labels.join("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_is_added_only_where_it_is_missing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "root:x:0:0::/root:/bin/sh\n10.0.0.2 node2 # node1").unwrap();
        let add = |name: &str| with_entry(file.path(), (name.into(), "new".into()));
        assert_eq!((add("root"), add("node2")), (None, None));
        assert!(add("node1").unwrap().ends_with("# node1\nnew\n"));
    }
}
