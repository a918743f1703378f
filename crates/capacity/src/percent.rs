//! Shares of sizes.

/// A damaged snapshot can have any size, so the product is taken in 128 bits.
pub fn percent_of(bytes: u64, percent: u64) -> u64 {
    (u128::from(bytes) * u128::from(percent) / 100) as u64
}
