//! Every message that is recognised, as a pattern over squeezed text and the way to read it.
//!
//! A new wording must hold one of the scanner's anchors, or it is missed in the middle of a long log.

use crate::text::messages::Found;
use crate::text::servers::{self, Refusal};
use crate::text::{Killer, Message, Victim, allocator, pools, size};

type Reader = fn(&Found) -> Option<Message>;

/// Where two patterns match at one place, the earlier wins.
pub(super) const WORDINGS: &[(&str, Reader)] = &[
    (r"freememoryondevice[a-z:0-9]{0,10}\([0-9./]+gib\)(?:onstartup)?islessthandesired", servers::occupied),
    (r"errorinmemoryprofiling\.initialfreememory", |_| servers::vllm(Refusal::Disturbed)),
    (
        r"maxseqlen\([0-9]+\)(?:islargerthanthemaximumnumberoftokens|,\(?[0-9.]+gibkvcacheisneeded)",
        servers::cache_too_small,
    ),
    (r"noavailablememoryforthecacheblocks", |_| {
        servers::vllm(Refusal::NoCache { share: None, least_share: None })
    }),
    (r"max_num_seqs\([0-9]+\)exceedsavailablemambacacheblocks", servers::too_few_states),
    (r"cudaoutofmemoryoccurredwhenwarmingup", servers::warm_up),
    (r"cudaerror:outofmemoryat[a-z0-9_./-]{0,200}cumem_allocator", |_| servers::vllm(Refusal::Mapping)),
    (r"\[torch_memory_saver\.cpp\][a-z_]{1,12}error(?::2\(|result=2file)", |_| {
        servers::sglang(Refusal::Mapping)
    }),
    // Each of these is a refusal that the program goes on from, with less.
    (r"memcreate[a-z_]{1,30}\(maynotbeanissue", |_| None),
    (r"cudnn_conv_algorithm_picker\.cc:[0-9]+\]resource_?exhausted:failedtoallocaterequestfor[0-9]", |_| {
        None
    }),
    (r"bestcudnnconvolutionalgorithm[a-z_:.]{0,40}outofmemorywhiletryingtoallocate", |_| None),
    (
        r"failedtoallocate[0-9.]+[a-z]+\([0-9]+bytes\)fromdevice:[a-z_:]{0,30}out_of_memory(?::outofmemory)?",
        pools::smaller,
    ),
    (r"thememorycapacityisunbalanced\.somegpus", servers::unbalanced),
    (r"notenoughmemory\.pleasetrytoincrease--mem|leavenogpumemoryforthekvcache", servers::no_static_memory),
    (r"leavesnoroomforthefullkvpool|\(mamba/linear-attention\)statecache(?:istoosmall|\.computed)", |_| {
        servers::sglang(Refusal::TooFewStates { requests: None, states: None })
    }),
    (r"outofmemory\.trytoloweryourbatchsize|alloc_req_slotsrunsoutofmemory", servers::cache_full),
    (r"notenoughhostmemory(?:available\.requesting|for[a-z0-9_,.-]{1,60}(?:pool|cache))", |_| {
        servers::sglang(Refusal::HostCache)
    }),
    (r"somemodulesaredispatchedonthecpuorthedisk|tryingtooffloadthewholemodeltothedisk", |_| {
        Some(Message::WeightsOffloaded)
    }),
    (r"outofmemorywhiletryingtoallocate[0-9]|failedtoallocaterequestfor[0-9]", pools::xla),
    (
        r"cumemallocasyncfailedtoallocate[0-9]+bytes(?::[a-z_:]{0,40}out_of_memory(?::outofmemory)?)?",
        pools::xla_async,
    ),
    (
        r"failedto(?:loadin-memorycubin|instantiatecudagraph|loadptxtextasamodule)[a-z().?:]{0,50}cuda_error_out_of_memory(?::outofmemory)?",
        |_| Some(Message::OutsidePool),
    ),
    (
        r"attemptingto(?:allocate|reserve)[0-9.]+[kmg][a-z]{0,30}\.thatwasnotpossible|ranoutofmemoryinmemoryspacehbm",
        pools::tpu,
    ),
    (r"allocator\([a-z0-9_]{1,30}\)ranoutofmemory", pools::bfc),
    (r"oomwhenallocatingtensor(?:with|of)shape", pools::tensorflow),
    (
        r"failedtoallocatememory\[op:|failedtoallocatememory\[\[\{\{node|resource_?exhausted:failedtoallocatememory|dsttensorisnotinitialized",
        pools::tensorflow_without_figures,
    ),
    (r"outofmemory(?:allocating|toallocate)[0-9,]+bytes\(?(?:allocatedsofar|total)?", pools::cupy),
    (r"failedtoallocatememoryforrequestedbufferofsize", pools::onnx),
    // These two are on the GPU, though they begin as the host's does.
    (
        r"std::bad_alloc:(?:out_of_memory|rmmfailure|cudaerrorat)(?:[^()]{0,300}?cudaerrormemoryallocation)?",
        pools::rmm,
    ),
    (r"std::bad_alloc:(?:cudaerrormemoryallocation|hiperroroutofmemory)", |_| {
        Some(Message::NativeAllocation)
    }),
    (
        r"allocating[0-9.]+mibondevice[0-9]+:(?:cuda|hip)mallocfailed:outofmemory|ggml_vulkan:devicememoryallocationofsize[0-9]+failed",
        pools::ggml,
    ),
    (r"outofmemoryerrorongpu[0-9]+\.cannotallocate[0-9]", pools::with_device),
    (r"failedtoalloc(?:ate)?[0-9]+bytesonhost:[a-z_:]{0,30}out_of_memory(?::outofmemory)?", |found| {
        Some(Message::Host { requested: found.request(regex!(r"^[a-z]*{size}")), pinned: true })
    }),
    (r"couldnotallocatetensorwith[0-9]+bytes\.thereisnotenoughgpu", pools::direct_ml),
    (r"error:invalidbuffersize:[0-9]|\[metal::malloc\]attemptingtoallocate[0-9]", |found| {
        Some(Message::MetalBuffer { requested: found.request(regex!(r"^[^0-9]*{size}")) })
    }),
    (r"\[expandablesegmentva\]failedtoreserve", |_| Some(Message::AddressSpace)),
    // It usually ends the allocator's own message, which is read with it.
    (r"backingthismempoolreturnednullptr", |found| {
        (!found.lead.contains("pytorch")).then_some(Message::CustomPool)
    }),
    (r"modelrequiresmoresystemmemory\(", |found| {
        let (needed, available) =
            (found.amount(regex!(r"^[a-z]*\({size}"))?, found.amount(regex!(r"available\({size}"))?);
        Some(Message::HostTooSmall { needed, available })
    }),
    (r"unabletommap[0-9]+bytesfromfile<[^>]{0,400}>:cannotallocatememory", |found| {
        Some(Message::Mapping { bytes: found.request(regex!(r"^[a-z]*{size}")) })
    }),
    (r"workerunexpectedlyexitswithaconnectionerror", |_| Some(Message::RemoteWorkerDied)),
    (
        r"failedtocudamalloc[0-9]+bytes|standardgpuresources:(?:allocfail|faissdeviceallocatorfail)",
        pools::faiss,
    ),
    (r"outofresource:[a-z0-9_]{1,200},?required:|sharedmemorysizelimitexceeded:requested", kernel_resources),
    (r"pagingfileistoosmall|\[winerror1455\]|\(oserror1455\)", |_| Some(Message::PagingFile)),
    (r"(?:cuda|hip|xpu)outofmemory\.?(?:triedtoallocate)?|triedtoallocate", allocator::native),
    (r"mpsbackendoutofmemory(?:\([^)]{0,150}\)\.?triedtoallocate)?", allocator::mps),
    (r"allocationondevice", allocator::malloc_async),
    (r"failedwithoomondevice", retry),
    (r#"nvml_success==[a-z_:().&>-]{1,80}internalassertfailedat"?[^"]{0,200}cudacachingallocator"#, |_| {
        Some(Message::NvmlAssertion)
    }),
    (r"cudafailure2?'outofmemory'|failedtocudacalloc(?:async)?[0-9]+bytes", nccl),
    (
        concat!(
            r"(?:cuda|hip)(?:driver|runtime)?error(?:\(2\))?:outofmemory",
            r"|error=?2:outofmemory|\[(?:cuda|hip)\]:outofmemory",
            r"|(?:cuda|hip)mallocfailed:outofmemory|cuda(?:runtime|errorin[a-z]{1,30}:2)\(outofmemory\)",
            r"|cudaerrormemoryallocation|errorcode2:outofmemory|hiperroroutofmemory",
            r"|cuda_error_out_of_memory|ur_result_error_out_of_device_memory|cudaerror2,outofmemory",
            r"|cudaerror2at[a-z0-9_./:-]{1,200}:outofmemory|kiogpucommandbuffercallbackerroroutofmemory",
            r"|cudafailedwitherroroutofmemory"
        ),
        |_| Some(Message::Driver),
    ),
    (
        concat!(
            r"(?:cublas|hipblas|cudnn|cusolver|cusparse)_status_(?:alloc_failed|not_initialized)",
            r"|(?:cudnn|cusolver)_status_internal_error|cufft_(?:alloc_failed|internal_error)"
        ),
        library_status,
    ),
    (r"unabletofindavalidcudnnalgorithm|unabletofindanenginetoexecute", |_| {
        Some(Message::Library { name: "cuDNN", status: None })
    }),
    (r"(?:can'?tallocatememory|notenoughmemory):youtriedtoallocate|memoryerror:unabletoallocate", |found| {
        let requested = found.request(regex!(r"^[a-z':]*toallocate{size}"));
        // Before 1.1 the size was rounded down to whole gigabytes.
        Some(Message::Host { requested: requested.filter(|&bytes| bytes > 0), pinned: false })
    }),
    (r"failedtocudahostalloc", |found| {
        Some(Message::Host {
            requested: found.request(regex!(r"^failedtocudahostalloc{size}")),
            pinned: true,
        })
    }),
    (r"\[errno12\]cannotallocatememory|:cannotallocatememory\(12\)|std::bad_alloc", |_| {
        Some(Message::Host { requested: None, pinned: false })
    }),
    (
        r"unexpectedbuserrorencounteredinworker|iskilledbysignal:buserror|exitswithreturncode=-7|signal7\(sigbus\)",
        |_| Some(Message::SharedMemory { certain: false }),
    ),
    (
        r"unableto(?:writeto|resize)file<?/torch_|unabletoallocatesharedmemory\(shm\)|failedtoextend/dev/shm",
        |_| Some(Message::SharedMemory { certain: true }),
    ),
    (r"errorwhilecreatingsharedmemorysegment", |_| Some(Message::SharedMemory { certain: false })),
    (r"(?:memorycgroup)?outofmemory:kill(?:ed)?process[0-9]+", kernel_kill),
    (r"detected[0-9]+oom[-_]killevent|task[0-9]+:outofmemory", |_| oom_kill(Killer::Scheduler)),
    (r#"(?:reason"?:"?|[0-9]/[0-9])oomkilled|oomkilled"?:true"#, |_| oom_kill(Killer::Container)),
    (r"killedduetothenoderunninglowonmemory|killedduetomemorypressure\(oom\)", |_| {
        oom_kill(Killer::MemoryMonitor)
    }),
    (
        r"iskilledbysignal:killed|signal9\(sigkill\)|exitcode:-9|withsignalsigkill|<signals\.sigkill:9>|exitswithreturncode=(?:-9|137)|onsignal9\(killed\)|withexitcode137",
        |found| Some(Message::Killed { loader_worker: found.matched.starts_with("iskilled") }),
    ),
    (r"dataloaderworker\(pid\(s\)[0-9,]+\)exitedunexpectedly", |_| Some(Message::WorkerExited)),
    (r"iskilledbysignal:(?:segmentation|aborted|floating|illegal)", |_| Some(Message::WorkerCrashed)),
    (r"producerprocesshasbeenterminatedbeforeallshared", |_| Some(Message::ProducerExited)),
    (r"producerprocesstriedtodeallocateover", |_| Some(Message::ProducerLimbo)),
    (r"device-sideasserttriggered|thread:\[[0-9,]+\]assertion|anillegalmemoryaccesswas", |_| {
        Some(Message::DeviceAssertion)
    }),
    (r"cannotre-initializecudainforkedsubprocess", |_| Some(Message::ForkedCuda)),
    (r"error:(?:\[errno[0-9]+\])?addressalreadyinuse|serversockethasfailedtolistenonany", |_| {
        Some(Message::AddressInUse)
    }),
    (
        r"exitswithreturncode=-?[1-9]|failed\(exitcode:-?[1-8]|\(coredumped\)|fatalpythonerror:|terminatecalledafterthrowing|exitedwithexitcode[1-9]",
        |_| Some(Message::Exited),
    ),
];

fn retry(found: &Found) -> Option<Message> {
    let bytes = |pattern| size::amount(&format!("{}b", found.capture(pattern)?));
    Some(Message::AllocatorRetry {
        device: found.number(regex!(r"^failedwithoomondevice([0-9]+)")),
        requested: found.request(regex!(r"^[a-z0-9]*whiletryingto(?:map|allocate){size}")),
        free: bytes(regex!(r"^[a-z0-9]*\(free:([0-9]+),")),
        total: bytes(regex!(r"^[a-z0-9]*\(free:[0-9]+,total:([0-9]+)\)")),
    })
}

fn kernel_resources(found: &Found) -> Option<Message> {
    // Inductor tries kernels that do not fit, and goes on with the rest.
    if regex!(r"^[^(]{0,400}(?:forbenchmarkchoice|ignoringthischoice)").is_match(found.text) {
        return None;
    }
    Some(Message::KernelResources {
        // Inductor puts the kernel's name in place of the resource, and checks only shared memory.
        is_shared_memory: !regex!(r"^outofresource:(?:threads|registers|tensormemory)")
            .is_match(found.matched),
        required: found.number(regex!(r"(?:required:|requested)([0-9]+)")),
        limit: found.number(regex!(r"(?:hardwarelimit|available):([0-9]+)")),
    })
}

fn nccl(found: &Found) -> Option<Message> {
    // host:pid:tid [device] file:line NCCL WARN
    let device = regex!(r":[0-9]+\[([0-9]+)\][^\[]*ncclwarn").captures(found.lead);
    Some(Message::Nccl {
        device: device.and_then(|device| device[1].parse().ok()),
        requested: found.request(regex!(r"^failedtocudacalloc(?:async)?{size}")),
    })
}

fn library_status(found: &Found) -> Option<Message> {
    let names = ["cuBLAS", "hipBLAS", "cuDNN", "cuSOLVER", "cuSPARSE", "cuFFT"];
    let name = names.into_iter().find(|name| found.matched.starts_with(&name.to_ascii_lowercase()))?;
    Some(Message::Library { name, status: Some(found.matched.to_ascii_uppercase()) })
}

fn oom_kill(by: Killer) -> Option<Message> {
    Some(Message::OomKill { by, victim: None })
}

fn kernel_kill(found: &Found) -> Option<Message> {
    let victim = found.number(regex!(r"process([0-9]+)")).map(|pid| Victim {
        pid,
        name: found.capture(regex!(r"^[a-z:]*[0-9]+\(([^)]{1,16})\)")).unwrap_or("unnamed").to_owned(),
        resident: found.amount(regex!(r"anon-rss:{size}")),
    });
    let by = if found.matched.starts_with("memorycgroup") { Killer::Cgroup } else { Killer::Kernel };
    Some(Message::OomKill { by, victim })
}
