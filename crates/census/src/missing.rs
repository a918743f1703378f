//! Decides where a census searches, from how many live bytes the user's names fail to reach.
//!
//! A healthy job misses some too: cuBLAS's workspaces, and a result that has no name yet. But those do not keep
//! rising, and a search is made only for bytes that the last one did not already miss.

use vramscope_wire::task::{EXIT, MAY_SEARCH, OOM, SEARCH};

use crate::heap::Search;

const WORTH_A_SEARCH: i64 = 8 << 20;
/// After this many rises in a row that were not garbage, the memory is taken to be somewhere else.
const MOST_RISES: u32 = 2;

pub struct Missing {
    /// What the latest search left unfound, and the latest that went everywhere. They follow the amount down.
    after_any: i64,
    after_everywhere: i64,
    rises: u32,
}

/// Blocks that are small, or are not PyTorch's, are found but not counted as live. So the amount can be negative.
fn is_news(missing: i64, before: i64) -> bool {
    missing.saturating_sub(before) >= WORTH_A_SEARCH && !(0..WORTH_A_SEARCH).contains(&missing)
}

impl Missing {
    pub const fn new() -> Missing {
        Missing { after_any: i64::MIN, after_everywhere: i64::MIN, rises: 0 }
    }

    pub fn choose(&mut self, missing: i64, tasks: u32, is_building_module: bool) -> Option<Search> {
        if self.after_any.saturating_sub(missing) >= WORTH_A_SEARCH {
            self.rises = 0;
        }
        self.after_any = self.after_any.min(missing);
        self.after_everywhere = self.after_everywhere.min(missing);
        if tasks & (SEARCH | OOM | EXIT) != 0 {
            return is_news(missing, self.after_everywhere).then_some(Search::Everywhere);
        }
        let search = if self.rises < MOST_RISES { Search::Garbage } else { Search::Everywhere };
        (tasks & MAY_SEARCH != 0 && !is_building_module && is_news(missing, self.after_any)).then_some(search)
    }

    pub fn note(&mut self, search: Search, still_missing: i64) {
        let was_in_vain = is_news(still_missing, self.after_any);
        self.after_any = still_missing;
        match search {
            Search::Garbage => self.rises = if was_in_vain { self.rises + 1 } else { 0 },
            Search::Everywhere => {
                self.after_everywhere = still_missing;
                self.rises = if was_in_vain { 0 } else { MOST_RISES };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Search::{Everywhere, Garbage};
    use super::*;

    /// The searches for these amounts in MiB, where those that are `successful` find all of it.
    fn searches(amounts: &[i64], successful: &[Search]) -> Vec<Option<Search>> {
        let mut state = Missing::new();
        let census = |&mib: &i64| {
            let search = state.choose(mib << 20, MAY_SEARCH, false)?;
            state.note(search, if successful.contains(&search) { 0 } else { mib << 20 });
            Some(search)
        };
        amounts.iter().map(census).collect()
    }

    #[test]
    fn a_workspace_and_passing_results_never_lead_into_libraries() {
        let made = searches(&[0, 32, 32, 130, 32, 64, 300, 64, 64], &[]);
        assert_eq!(made.into_iter().flatten().collect::<Vec<_>>(), [Garbage; 4]);
    }

    #[test]
    fn a_leak_is_followed_to_where_it_is() {
        let leak = [10, 20, 30, 40];
        assert_eq!(searches(&leak, &[Garbage]), [Some(Garbage); 4]);
        assert_eq!(searches(&leak, &[Everywhere]), [Garbage, Garbage, Everywhere, Everywhere].map(Some));
    }

    #[test]
    fn the_last_census_looks_everywhere_for_what_was_not_garbage() {
        let mut state = Missing::new();
        state.note(Garbage, 100 << 20);
        assert_eq!(state.choose(100 << 20, EXIT, false), Some(Everywhere));
    }
}
