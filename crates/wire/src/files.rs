//! Tells the user's own files from libraries', in the same way inside the job and outside it.

/// Whether a file belongs to Python or to an installed package, not to the user's own project.
pub fn is_library(file: &str) -> bool {
    let in_standard_library = || {
        ["/lib/python3", "/lib64/python3"].iter().any(|folder| file.contains(folder))
            || file.starts_with("<frozen")
    };
    // Scripts such as torchrun, and code that PyTorch generates.
    let generated = || {
        ["/bin/torchrun", "/torchinductor_", "<eval_with_key>", "<string>"]
            .iter()
            .any(|part| file.contains(part))
    };
    file.contains("-packages/") || in_standard_library() || generated() || is_framework(file)
}

/// Whether a file is PyTorch's own, wherever PyTorch is installed.
pub fn is_framework(file: &str) -> bool {
    const PARTS: [&str; 14] = [
        "_",
        "amp/",
        "autograd/",
        "cuda/",
        "distributed/",
        "functional.py",
        "fx/",
        "multiprocessing/",
        "nn/",
        "optim/",
        "serialization.py",
        "storage.py",
        "utils/_",
        "utils/data/",
    ];
    let within =
        file.rsplit_once("/torch/").map(|(_, within)| within).or_else(|| file.strip_prefix("torch/"));
    file.contains("-packages/torch/")
        || within.is_some_and(|within| PARTS.iter().any(|part| within.starts_with(part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_users_files_are_told_from_libraries() {
        for file in [
            "/srv/train.py",
            "/home/a/torch/train.py",
            "/srv/lib/model.py",
            "<stdin>",
            "/tmp/ipykernel_7/12.py",
        ] {
            assert!(!is_library(file), "{file}");
        }
        for file in [
            "/v/lib/python3.11/site-packages/timm/x.py",
            "/usr/lib/python3.12/copy.py",
            "/src/pytorch/torch/nn/init.py",
        ] {
            assert!(is_library(file), "{file}");
        }
    }
}
