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
    ContextLength,
    /// An assignment that keeps the KV cache in 8 bits.
    QuantisedCache,
    /// The size of the part of its cache that is on the host.
    HostCacheSize,
    /// The most that a library's own pool may take.
    PoolLimit,
    /// An instruction that makes that pool take less at the start.
    SmallerPool,
}
