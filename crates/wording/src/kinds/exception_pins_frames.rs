use vramscope_diagnose::Finding;
use vramscope_diagnose::kinds::exception_pins_frames::{ExceptionPinsFrames, Keeper};

use crate::finding::Words;
use crate::leak;

pub fn words(finding: &Finding, ExceptionPinsFrames { extent, keeper }: &ExceptionPinsFrames) -> Words {
    let fix = match keeper {
        Keeper::LogRecord => {
            "a log record that is kept keeps its exc_info: log traceback.format_exc() as text in \
                              its place, or use a handler that keeps no records"
                .into()
        }
        Keeper::Container(name) => format!(
            "put the exception's text in {name}, not the exception: str(error), or traceback.format_exc() for the \
             whole trace. If the object is needed, keep error.with_traceback(None)"
        ),
        Keeper::Handler => {
            "leave the except block before trying again: set a flag in it, and retry after it".into()
        }
    };
    leak::words(finding, extent, "is kept by the frames in an exception's traceback", fix)
}
