//! Lists the files in src/known, so that adding a library is adding one file.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=src/known");
    let folder = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").unwrap()).join("src/known");
    let mut files: Vec<PathBuf> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "rs"));
    files.sort();
    let (mut modules, mut list) = (String::new(), String::new());
    for file in &files {
        let name = file.file_stem().unwrap().to_string_lossy();
        writeln!(modules, "#[path = {file:?}] pub mod {name};").unwrap();
        write!(list, "&{name}::LIBRARY, ").unwrap();
    }
    let code = format!("{modules}static KNOWN: &[&Library] = &[{list}];");
    fs::write(PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("known.rs"), code).unwrap();
}
