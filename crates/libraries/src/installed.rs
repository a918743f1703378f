//! Which of a job's files are installed, and which are the user's own.
//!
//! A recording lists the job's installed folders, which [`Finder`] recognises by what is in them. Snapshots,
//! logs and earlier recordings have only paths, so for them the folders are [inferred](Installed::infer).

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use vramscope_wire::files::{Contents, Folder};

use crate::{Class, Library, torch};

/// About every other entry of a folder of packages is a distribution's record, so one shows up early.
const ENTRIES_READ: usize = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Installed {
    folders: Vec<Folder>,
}

impl Installed {
    pub fn add(&mut self, folder: Folder) {
        if !self.folders.contains(&folder) {
            self.folders.push(folder);
        }
    }

    pub fn classify(&self, file: &str, function: &str) -> Class {
        let within = self.folders.iter().filter_map(|folder| Some((below(folder, file)?, folder)));
        // site-packages may lie inside the standard library's folder, so the innermost counts.
        match within.min_by_key(|(path, _)| path.len()) {
            Some((path, folder)) => {
                Class::installed(file, path, function, folder.contents == Contents::Standard)
            }
            None if Library::all().iter().any(|library| (library.generates)(file)) => Class::generated(),
            None => Class::default(),
        }
    }

    pub fn is_users(&self, file: &str) -> bool {
        self.classify(file, "").is_users()
    }

    /// The installed folder that a path alone suggests, by the layouts that Python's installers use.
    pub fn infer(file: &str) -> Option<Folder> {
        let up_to = |end: usize, contents| Folder { path: file[..end].into(), contents };
        let folders = || file.match_indices('/').map(|(end, _)| (end + 1, Path::new(&file[..end])));
        let holds_packages = |path: &Path| path.ends_with("site-packages") || path.ends_with("dist-packages");
        let is_standard = |path: &Path| {
            let is_in_lib = path.parent().is_some_and(|it| it.ends_with("lib") || it.ends_with("lib64"));
            let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
            name == "Lib" || (is_in_lib && name.starts_with("python"))
        };
        let last = |test: &dyn Fn(&Path) -> bool| folders().rfind(|(_, path)| test(path)).map(|(end, _)| end);
        (last(&holds_packages).map(|end| up_to(end, Contents::Packages)))
            .or_else(|| last(&is_standard).map(|end| up_to(end, Contents::Standard)))
            .or_else(|| torch::source_tree(file).map(|end| up_to(end, Contents::Package("torch".into()))))
    }

    /// Classifies a frame of which only the path is known, as in a log.
    pub fn classify_by_path(file: &str, function: &str) -> Class {
        Installed { folders: Installed::infer(file).into_iter().collect() }.classify(file, function)
    }
}

fn below<'a>(folder: &Folder, file: &'a str) -> Option<&'a str> {
    let path = file.strip_prefix(&folder.path)?;
    match &folder.contents {
        Contents::Package(package) => path.strip_prefix(package)?.starts_with('/').then_some(path),
        Contents::Standard | Contents::Packages => Some(path),
    }
}

/// Looks for a running job's installed folders on disk. Each folder is looked at once.
#[derive(Default)]
pub struct Finder {
    pub installed: Installed,
    seen: HashSet<String>,
}

impl Finder {
    /// Looks at the folders around a file that process `pid` runs, and returns what is newly found.
    pub fn look_around(&mut self, file: &str, pid: u32) -> Vec<Folder> {
        let mut found = Vec::new();
        // The file may be in an archive, or in another container's file system.
        if Path::new(file).is_absolute() && !Path::new(file).exists() {
            found.extend(Installed::infer(file).filter(|folder| !self.installed.folders.contains(folder)));
            found.iter().for_each(|folder| self.installed.add(folder.clone()));
            return found;
        }
        for (end, _) in file.match_indices('/') {
            let folder = &file[..=end];
            // Nothing is installed inside a package.
            let is_inside = |it: &Folder| it.contents != Contents::Standard && below(it, folder).is_some();
            if self.installed.folders.iter().any(is_inside) {
                break;
            }
            found.extend(self.look_at(folder, pid));
        }
        found
    }

    /// Whether a file is the user's. The disk is read only if no folder that is known holds the file.
    pub fn is_users(&mut self, file: &str, pid: u32) -> bool {
        self.installed.is_users(file)
            && (self.look_around(file, pid).is_empty() || self.installed.is_users(file))
    }

    /// `folder` ends with a slash.
    fn look_at(&mut self, folder: &str, pid: u32) -> Vec<Folder> {
        if !self.seen.insert(folder.into()) {
            return Vec::new();
        }
        let process = PathBuf::from(format!("/proc/{pid}"));
        let on_disk = process.join("cwd").join(folder);
        let found: Vec<Folder> = contents(&on_disk, &process)
            .into_iter()
            .map(|contents| Folder { path: folder.into(), contents })
            .collect();
        found.iter().for_each(|folder| self.installed.add(folder.clone()));
        found
    }
}

fn contents(folder: &Path, process: &Path) -> Vec<Contents> {
    // CPython finds its own library by `os.py`. A project may have a file of that name, but no `encodings`.
    if folder.join("os.py").exists() && folder.join("encodings/aliases.py").exists() {
        return vec![Contents::Standard];
    }
    let is_in_environment = folder.ends_with("site-packages") && folder.join("../../../pyvenv.cfg").exists();
    if is_in_environment || (has_distributions(folder) && !is_project(folder, process)) {
        return vec![Contents::Packages];
    }
    let landmarks = Library::all().iter().filter_map(|library| library.landmark);
    let present = landmarks.filter(|landmark| folder.join(landmark).exists());
    present.filter_map(|landmark| Some(Contents::Package(landmark.split_once('/')?.0.into()))).collect()
}

/// Installers leave a record beside each package. An unversioned `.egg-info` is a project's own build output.
fn has_distributions(folder: &Path) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten().take(ENTRIES_READ);
    entries.any(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        name.ends_with(".dist-info") || (name.ends_with(".egg-info") && is_versioned(&name))
    })
}

fn is_versioned(name: &str) -> bool {
    name.split('-').nth(1).is_some_and(|version| version.starts_with(|first: char| first.is_ascii_digit()))
}

/// `pip install --target .` puts packages beside the user's own script.
fn is_project(folder: &Path, process: &Path) -> bool {
    let (cwd, command) = (process.join("cwd"), fs::read(process.join("cmdline")).unwrap_or_default());
    let command = String::from_utf8_lossy(&command);
    let scripts = command.split('\0').filter(|word| word.ends_with(".py"));
    let mut own =
        scripts.filter_map(|script| Some(cwd.join(script).parent()?.to_owned())).chain([cwd.clone()]);
    folder.canonicalize().is_ok_and(|folder| own.any(|own| own.canonicalize().is_ok_and(|own| own == folder)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Origin, Purpose};

    #[test]
    fn a_folder_is_installed_by_what_it_holds_and_not_by_its_name() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("python/os.py", Origin::Standard),
            ("python/encodings/aliases.py", Origin::Standard),
            ("python/extra/timm-1.0.dist-info/RECORD", Origin::Package),
            ("python/extra/timm/models/vit.py", Origin::Package),
            ("python/extra/torch/optim/adam.py", Origin::PyTorch),
            ("checkout/torch/lib/libc10.so", Origin::PyTorch),
            ("checkout/torch/nn/init.py", Origin::PyTorch),
            ("checkout/test/test_nn.py", Origin::User),
            ("ml-packages/train.py", Origin::User),
            ("lib/python3.12/site-packages/train.py", Origin::User),
            ("project/project.egg-info/PKG-INFO", Origin::User),
            ("project/torch/optim/adam.py", Origin::User),
        ];
        let files = files.map(|(file, origin)| (root.path().join(file), origin));
        for (file, _) in &files {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }
        let mut finder = Finder::default();
        for (file, origin) in &files {
            let file = file.to_str().unwrap();
            finder.look_around(file, std::process::id());
            let class = finder.installed.classify(file, "step");
            assert_eq!(class.origin, *origin, "{file}");
            assert_eq!(
                class.is_for(Purpose::Optimizer),
                file.ends_with("extra/torch/optim/adam.py"),
                "{file}"
            );
        }
    }

    #[test]
    fn a_path_alone_is_judged_by_pythons_layouts() {
        for (file, origin) in [
            ("/home/a/torch/train.py", Origin::User),
            ("/srv/ml-packages/train.py", Origin::User),
            ("/srv/torchinductor_tests/train.py", Origin::User),
            ("<stdin>", Origin::User),
            ("<frozen runpy>", Origin::Generated),
            ("/tmp/cache/ab/cabdefghijklmnopqrstuvwxyz234567abcdefghijklmnopqrst.py", Origin::Generated),
            ("/v/lib/python3.11/site-packages/timm/x.py", Origin::Package),
            ("/usr/lib/python3.12/copy.py", Origin::Standard),
            ("C:/Python312/Lib/copy.py", Origin::Standard),
            ("/src/pytorch/torch/nn/init.py", Origin::PyTorch),
            ("torch/nn/init.py", Origin::PyTorch),
        ] {
            assert_eq!(Installed::classify_by_path(file, "").origin, origin, "{file}");
        }
    }
}
