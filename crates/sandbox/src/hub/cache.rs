//! Keeps what the proxy downloads in the user's real cache, so that a model is fetched once.
//!
//! The job's own copy goes to the layer like any other file. What is kept here came from the hub and never passed
//! through the job. Files are only added, and each appears whole.

use std::env;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use percent_encoding::percent_decode_str;
use tempfile::NamedTempFile;
use ureq::http::{Method, Request, Response, StatusCode};

use super::upstream::{COMMIT, LINKED_ETAG};
use crate::files::layer::rebased;
use crate::policy::canonical;
use crate::scratch::{LAYER, PRIVATE};

/// Where `huggingface_hub` keeps its downloads.
pub fn cache_folder() -> Option<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || set("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = || set("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    let folder =
        set("HF_HUB_CACHE").or(set("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")))?;
    Some(match folder.strip_prefix("~") {
        Ok(rest) => env::home_dir()?.join(rest),
        Err(_) => folder,
    })
}

pub struct Cache {
    folder: Option<PathBuf>,
    scratch: PathBuf,
}

pub struct Download {
    file: NamedTempFile,
    missing_bytes: u64,
    repository: PathBuf,
    revision: String,
    commit: String,
    name: PathBuf,
    etag: String,
}

impl Cache {
    pub fn new(scratch: &Path) -> Cache {
        Cache { folder: cache_folder().map(|folder| canonical(&folder)), scratch: scratch.into() }
    }

    /// `None` unless the response is a whole file of a repository.
    pub fn begin<A, B>(&self, request: &Request<A>, response: &Response<B>) -> Option<Download> {
        let field = |name| response.headers().get(name)?.to_str().ok();
        if request.method() != Method::GET || response.status() != StatusCode::OK {
            return None;
        }
        let (repository, revision, name) = parse_path(request.uri().path())?;
        let repository = self.folder.as_ref()?.join(repository);
        // A job that downloads to some other folder would never look in this cache.
        let is_in_use =
            rebased(&repository, Path::new("/"), &self.scratch.join(LAYER)).join("blobs").is_dir();
        let etag = field(LINKED_ETAG).or(field("etag"))?.trim_start_matches("W/").trim_matches('"');
        let commit = field(COMMIT)?;
        if !is_in_use || !is_hash(etag) || !is_hash(commit) || field("content-encoding").is_some() {
            return None;
        }
        Some(Download {
            file: readable_file_in(&self.scratch.join(PRIVATE)).ok()?,
            missing_bytes: field("content-length")?.parse().ok()?,
            repository,
            revision,
            commit: commit.into(),
            name,
            etag: etag.into(),
        })
    }
}

impl Download {
    /// Gives the download back if more is to come. A failure only means that the file is not kept.
    pub fn add(mut self, bytes: &[u8]) -> Option<Download> {
        self.file.write_all(bytes).ok()?;
        self.missing_bytes = self.missing_bytes.checked_sub(bytes.len() as u64)?;
        if self.missing_bytes > 0 {
            return Some(self);
        }
        let _ = self.keep();
        None
    }

    fn keep(self) -> io::Result<()> {
        let blobs = self.repository.join("blobs");
        let blob = blobs.join(&self.etag);
        fs::create_dir_all(&blobs)?;
        if fs::hard_link(&self.file, &blob).is_err() && !blob.exists() {
            let mut copy = readable_file_in(&blobs)?;
            io::copy(&mut File::open(&self.file)?, copy.as_file_mut())?;
            copy.persist_noclobber(&blob)?;
        }
        let pointer = self.repository.join("snapshots").join(&self.commit).join(&self.name);
        let up: PathBuf = self.name.iter().map(|_| "..").chain([".."]).collect();
        pointer.parent().map_or(Ok(()), fs::create_dir_all)?;
        symlink(up.join("blobs").join(&self.etag), pointer)?;
        // A branch that is already there stays, since the user's offline jobs may have all of its files.
        if self.revision != self.commit {
            let branch = self.repository.join("refs").join(&self.revision);
            branch.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::create_new(branch)?.write_all(self.commit.as_bytes())?;
        }
        Ok(())
    }
}

/// Has the usual mode, since a cache may be shared by a group.
fn readable_file_in(folder: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The repository's folder in the cache, the revision and the file, from `/[KIND/]OWNER/NAME/resolve/REVISION/FILE`.
fn parse_path(path: &str) -> Option<(String, String, PathBuf)> {
    let (repository, rest) = path.strip_prefix('/')?.split_once("/resolve/")?;
    let (revision, name) = rest.split_once('/')?;
    let decode = |text| {
        let text = percent_decode_str(text).decode_utf8().ok()?.into_owned();
        let stays_below = Path::new(&text).components().all(|part| matches!(part, Component::Normal(_)));
        (stays_below && !text.is_empty()).then_some(text)
    };
    let kind = if repository.starts_with("datasets/") || repository.starts_with("spaces/") {
        ""
    } else {
        "models--"
    };
    Some((format!("{kind}{}", repository.replace('/', "--")), decode(revision)?, decode(name)?.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_names_a_file_inside_its_repository() {
        let parsed = parse_path("/datasets/me/data/resolve/refs%2Fpr%2F1/a/b%20c.txt");
        assert_eq!(parsed, Some(("datasets--me--data".into(), "refs/pr/1".into(), "a/b c.txt".into())));
        assert_eq!(parse_path("/gpt2/resolve/main/config.json").unwrap().0, "models--gpt2");
        assert_eq!(parse_path("/me/model/resolve/main/%2E%2E/x"), None);
        assert_eq!(parse_path("/me/model/resolve/%2Fetc/x"), None);
    }
}
