//! Keeps a simulated job from changing files. It believes that it is training, and saves garbage.
//!
//! This guards against accidents, and is no barrier to a program that means harm.

mod deny;
mod overlay;

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fs};

use anyhow::{Context, anyhow};

use vramscope_sim_machine::notes;

use crate::Scratch;
use crate::notes::CONTAINED;

#[derive(Clone, Copy, PartialEq)]
pub enum Writes {
    /// They go to a layer that is thrown away. Where the kernel refuses that, they are denied.
    Discard,
    Deny,
    Allow,
}

impl Writes {
    pub fn name(self) -> &'static str {
        match self {
            Writes::Discard => "discard",
            Writes::Deny => "deny",
            Writes::Allow => "allow",
        }
    }
}

impl FromStr for Writes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Writes, Self::Err> {
        let all = [Writes::Discard, Writes::Deny, Writes::Allow];
        all.into_iter().find(|writes| writes.name() == text).ok_or("give discard, deny or allow")
    }
}

/// Contains this process, which must have one thread, and all that it starts.
pub fn enter(writes: Writes, scratch: &Scratch) -> anyhow::Result<()> {
    let kept: Vec<_> =
        download_caches().into_iter().filter(|cache| cache.is_dir()).chain([scratch.shared()]).collect();
    let entered = match writes {
        Writes::Allow => Ok(writes),
        Writes::Deny => deny::enter(&kept, scratch).map(|()| writes).context("cannot deny the job's writes"),
        Writes::Discard => overlay::enter(&kept, scratch).map(|()| writes).or_else(|no_overlay| {
            deny::enter(&kept, scratch).map(|()| Writes::Deny).map_err(|no_landlock| {
                anyhow!(
                    "the job was not started, since it could overwrite real files with garbage: this kernel \
                     gives neither an overlay ({no_overlay:#}) nor Landlock ({no_landlock:#}). In a throw-away \
                     copy or container, pass --writes allow"
                )
            })
        }),
    };
    notes::write(CONTAINED, entered?.name());
    Ok(())
}

/// Where downloaded models are kept. What a job computes, such as a mapped dataset, is cached elsewhere.
fn download_caches() -> Vec<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let within = |folder: &Option<PathBuf>, name| folder.as_ref().map(|folder| folder.join(name));
    let caches = set("XDG_CACHE_HOME").or(within(&env::home_dir(), ".cache"));
    let hugging_face = set("HF_HOME").or(within(&caches, "huggingface"));
    let all = [
        set("HF_HUB_CACHE").or(set("HUGGINGFACE_HUB_CACHE")).or(within(&hugging_face, "hub")),
        set("HF_XET_CACHE").or(within(&hugging_face, "xet")),
        within(&set("TORCH_HOME").or(within(&caches, "torch")), "hub"),
    ];
    // A cache that holds the working folder holds the job's own files too.
    let here = env::current_dir().unwrap_or_default();
    let resolved = all.into_iter().flatten().map(|cache| cache.canonicalize().unwrap_or(here.join(cache)));
    resolved.filter(|cache| !here.starts_with(cache)).collect()
}

/// The download caches that did not exist. They must, to be let through, and go again if they stay empty.
pub(crate) struct NewCaches(Vec<PathBuf>);

impl NewCaches {
    pub fn make() -> NewCaches {
        let mut made = Vec::new();
        for cache in download_caches() {
            let missing: Vec<&Path> = cache.ancestors().take_while(|folder| !folder.exists()).collect();
            made.extend(
                missing.into_iter().rev().filter(|folder| fs::create_dir(folder).is_ok()).map(PathBuf::from),
            );
        }
        NewCaches(made)
    }
}

impl Drop for NewCaches {
    fn drop(&mut self) {
        for folder in self.0.iter().rev() {
            let _ = fs::remove_dir(folder);
        }
    }
}
