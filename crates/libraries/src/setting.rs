/// Something that the user can change, which several libraries spell in their own ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    /// The share of the GPU that a serving engine takes.
    MemoryShare,
    /// The size of its KV cache, which overrides the share.
    CacheSize,
    ConcurrentRequests,
    BatchedTokens,
    /// An instruction that makes it capture fewer CUDA graphs, or none.
    FewerGraphs,
    TensorParallelism,
}
