//! The same advice, in the terms of the machine and the program that failed.

use vramscope_import::text::{Engine, Program, Setting, Stage, System};

#[derive(Clone, Copy)]
pub(super) struct Advice(pub Setting);

impl Advice {
    fn is_linux(self) -> bool {
        self.0.system == System::Linux
    }

    /// The way to better evidence. vramscope records only on Linux, and `what` says what that would show.
    pub fn record(self, what: &str) -> String {
        match self.0.system {
            System::Linux => format!("run the job again under `vramscope run -- COMMAND`{what}"),
            System::Windows => "print torch.cuda.memory_summary() as the job goes".into(),
            System::Mac => "print torch.mps.current_allocated_memory() as the job goes".into(),
        }
    }

    /// What lists a GPU's processes.
    pub fn monitor(self) -> &'static str {
        match self.0.system {
            System::Linux => "`vramscope top` or nvidia-smi",
            System::Windows => "Task Manager (Details, with the column Dedicated GPU memory)",
            System::Mac => "Activity Monitor",
        }
    }

    pub fn has_expandable_segments(self) -> bool {
        self.is_linux()
    }

    pub fn need_less(self) -> String {
        match self.0.program {
            Program::Server(engine) => self.for_server(engine),
            Program::ImageGenerator => "need less at once: a smaller image or batch, fewer frames, tiled VAE \
                                        decoding, quantised weights, or offloading the models to the CPU"
                .into(),
            Program::TextGenerator => "need less at once: fewer prompts in a batch, shorter prompts, a lower \
                                       max_new_tokens or num_beams, or quantised weights"
                .into(),
            Program::Unknown => "need less at once: a smaller batch with gradient accumulation, activation \
                                 checkpointing, mixed precision, or a sharded model; for inference, torch.no_grad()"
                .into(),
        }
    }

    pub fn flags(self, engine: Engine) -> Flags {
        let usual = flags(engine);
        if self.0.has_fixed_cache { Flags { share: "kv_cache_memory_bytes", ..usual } } else { usual }
    }

    /// A server fills its share with the KV cache, so after start-up it is the room outside that share that is short.
    pub fn for_server(self, engine: Engine) -> String {
        let Flags { share, requests, batch, graphs, .. } = self.flags(engine);
        match self.0.stage {
            Some(Stage::LoadingWeights) => {
                format!("the weights do not fit, whatever {share} is: {}", smaller_weights(engine))
            }
            Some(Stage::Profiling) => format!(
                "lower {batch} or {requests}, which size this trial run, or {}",
                smaller_weights(engine)
            ),
            Some(Stage::CapturingGraphs) => {
                format!("lower {share}, which leaves more room for CUDA graphs, or {graphs}")
            }
            Some(Stage::Waking) => format!(
                "lower {share}, or have the trainer that shares the GPU offload its model and call \
                 torch.cuda.empty_cache() before the engine wakes"
            ),
            None => format!(
                "lower {share}, which leaves more room outside the KV cache, or lower {requests} or {batch}"
            ),
        }
    }

    pub fn less_host_memory(self) -> String {
        let more = match self.0.system {
            System::Windows => "close other programs, enlarge the paging file or add memory",
            _ => "give the job more host memory",
        };
        let less = match self.0.program {
            _ if self.0.host_use.is_some() => {
                "offload less to the CPU in DeepSpeed's configuration, or run fewer ranks on each node"
            }
            Program::Unknown => {
                "fewer DataLoader workers, a smaller prefetch_factor, and a dataset index in NumPy arrays, as each \
                                 worker comes to copy Python lists and dicts"
            }
            _ => "smaller or quantised weights, and less offloading to the CPU",
        };
        format!("{more}, or need less: {less}")
    }

    pub fn confirm_kill(self) -> &'static str {
        match self.0.system {
            System::Linux => {
                "`dmesg -T`, `sacct` or the pod's status says whether the host's OOM killer sent it"
            }
            System::Windows | System::Mac => "watch the host's memory while the job runs",
        }
    }

    pub fn after_worker_died(self) -> String {
        let look = if self.is_linux() { "see `dmesg -T` and `df -h /dev/shm`" } else { self.confirm_kill() };
        format!("{look}; with num_workers=0 a crash shows its own traceback")
    }
}

/// An engine's own names for its settings.
pub(super) struct Flags {
    pub name: &'static str,
    pub share: &'static str,
    pub requests: &'static str,
    pub batch: &'static str,
    pub graphs: &'static str,
    pub parallel: &'static str,
}

fn flags(engine: Engine) -> Flags {
    match engine {
        Engine::Vllm => Flags {
            name: "vLLM",
            share: "gpu_memory_utilization",
            requests: "max_num_seqs",
            batch: "max_num_batched_tokens",
            graphs: "do without them: enforce_eager",
            parallel: "tensor_parallel_size",
        },
        Engine::Sglang => Flags {
            name: "SGLang",
            share: "--mem-fraction-static",
            requests: "--max-running-requests",
            batch: "--chunked-prefill-size",
            graphs: "lower --cuda-graph-max-bs (--cuda-graph-max-bs-decode in newer releases)",
            parallel: "--tp-size",
        },
    }
}

pub(super) fn smaller_weights(engine: Engine) -> String {
    format!("use a quantised model, or spread it over more GPUs with {}", flags(engine).parallel)
}
