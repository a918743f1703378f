//! Which findings are new, which are gone, and which stay.

use std::cmp::Ordering;

use crate::{Finding, Location};
use serde::Serialize;

use crate::diff::lines;

#[derive(Clone, Debug, Serialize)]
pub struct FindingChange {
    pub status: Status,
    pub before: Option<Finding>,
    pub after: Option<Finding>,
}

/// `Worse` and `Better` are changes of severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    New,
    Worse,
    /// It is gone or milder, but the later run shows too little to say that it was cured.
    Unconfirmed,
    Fixed,
    Better,
    Remains,
}

fn share_a_line(before: &Finding, after: &Finding) -> bool {
    // Callers say little: every leak of a script is called from its `main()`.
    fn own(finding: &Finding) -> Vec<&Location> {
        finding.locations.iter().filter(|at| !at.is_caller).collect()
    }
    let (before, after) = (own(before), own(after));
    (before.is_empty() && after.is_empty()) || lines::pair(&before, &after).iter().any(Option::is_some)
}

fn same_holder(before: &Finding, after: &Finding) -> bool {
    before.holder_root.is_some() && before.holder_root == after.holder_root
}

/// `can_clear` says whether the later run shows enough to vouch for an earlier finding's cure.
pub(crate) fn compare(
    before: &[Finding],
    after: &[Finding],
    can_clear: impl Fn(&Finding) -> bool,
) -> Vec<FindingChange> {
    let tests = [
        |old: &Finding, new: &Finding| same_holder(old, new) && share_a_line(old, new),
        same_holder,
        share_a_line,
    ];
    let mut unmatched: Vec<&Finding> = before.iter().collect();
    let mut partners: Vec<Option<&Finding>> = vec![None; after.len()];
    for test in tests {
        for (new, partner) in after.iter().zip(&mut partners).filter(|(_, partner)| partner.is_none()) {
            let found = unmatched.iter().position(|old| old.kind == new.kind && test(old, new));
            *partner = found.map(|index| unmatched.remove(index));
        }
    }
    let if_proven = |status, old: &Finding| if can_clear(old) { status } else { Status::Unconfirmed };
    let change = |(new, old): (&Finding, Option<&Finding>)| {
        let status = old.map_or(Status::New, |old| match new.severity.cmp(&old.severity) {
            Ordering::Greater => Status::Worse,
            Ordering::Less => if_proven(Status::Better, old),
            Ordering::Equal => Status::Remains,
        });
        FindingChange { status, before: old.cloned(), after: Some(new.clone()) }
    };
    let fixed = |old: &Finding| FindingChange {
        status: if_proven(Status::Fixed, old),
        before: Some(old.clone()),
        after: None,
    };
    let mut changes: Vec<_> =
        after.iter().zip(partners).map(change).chain(unmatched.into_iter().map(fixed)).collect();
    changes.sort_by_key(|change| change.status);
    changes
}
