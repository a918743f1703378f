//! Runs a script whose interpreter only the job can see, as in a virtual environment that the job has made.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, FileType, access};

use super::{Files, Place};
use crate::calls::PathArgument;
use crate::tracee::Call;

/// How much of a script the kernel reads to find the interpreter.
const HEADER_BYTES: u64 = 256;

impl Files<'_> {
    /// The kernel would look for the interpreter outside the layer, and would give it the script's actual path.
    /// So where the layer has either, this builds the interpreter's `argv` as the kernel does, and gives its path.
    pub(super) fn find_interpreter(
        &mut self,
        call: &mut Call,
        script: &Place,
        path: PathArgument,
        argv: usize,
    ) -> io::Result<Option<PathBuf>> {
        let header = read_header(script).unwrap_or_default();
        let Some(line) = header.strip_prefix(b"#!").and_then(|rest| rest.split(|&byte| byte == b'\n').next())
        else {
            return Ok(None);
        };
        // All that follows the interpreter is one argument.
        let words = line.trim_ascii().splitn(2, u8::is_ascii_whitespace);
        let words: Vec<_> = words.map(|word| Path::new(OsStr::from_bytes(word.trim_ascii()))).collect();
        let interpreter = self.resolve(call.thread, libc::AT_FDCWD, words[0], true)?;
        if !interpreter.is_redirected && !script.is_redirected {
            return Ok(None);
        }
        access(&script.actual, Access::EXEC_OK)?;
        let mut arguments = words.iter().map(|word| call.store_path(word)).collect::<io::Result<Vec<_>>>()?;
        arguments.push(match path.folder {
            None => call.arguments[path.path],
            Some(_) => call.store_path(&script.seen)?,
        });
        for index in 0.. {
            let [argument] = call.thread.read_words(call.arguments[argv] + 8 * index)?;
            if argument == 0 {
                break;
            } else if index > 0 {
                arguments.push(argument);
            }
        }
        arguments.push(0);
        call.arguments[argv] = call.store_words(&arguments)?;
        Ok(Some(interpreter.actual))
    }
}

fn read_header(script: &Place) -> io::Result<Vec<u8>> {
    let mut header = Vec::new();
    if script.kind == Some(FileType::RegularFile) {
        File::open(&script.actual)?.take(HEADER_BYTES).read_to_end(&mut header)?;
    }
    Ok(header)
}
