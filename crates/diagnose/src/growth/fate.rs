//! What becomes of the tensors that pile up in one of the user's containers.

use vramscope_ledger::Site;
use vramscope_source::{Field, Form, How, Loop, Node, Store, Use};
use vramscope_wire::census::{Root, Step};

use super::leak::Part;
use super::trend::Trend;
use crate::case::Case;
use crate::idioms::{Cut, may_reach_backward};
use crate::retainer::Retainer;

#[derive(Clone, Copy)]
pub enum Fate<'a> {
    /// The loop gathers them, and this then uses them all.
    Gathered(Node<'a>),
    /// Every iteration reads all of them here, as attention reads its cache.
    ReadEachIteration(Node<'a>),
    /// It takes no more than so many, where that is known, and is not full yet.
    Bounded(Option<u64>),
    /// They outlive any use.
    Kept,
}

pub fn of<'a>(case: &'a Case, part: &Part<'a>, trend: &Trend, retainer: Option<&Retainer<'a>>) -> Fate<'a> {
    let longest = part.holder.and_then(|holder| holder.lengths.iter().max_by_key(|length| length.items));
    if let Some(bound) = longest.and_then(|length| length.bound) {
        return Fate::Bounded(Some(bound));
    }
    if let Some(collection) = collecting_expression(case, part, retainer) {
        return Fate::Gathered(collection);
    }
    let Some(retainer) = retainer else { return Fate::Kept };
    let stores = retainer.stores(case, part.site.stack, Cut::Drop);
    let whole = whole_reads(case, part, retainer, &stores);
    let runs_with_store = |other: Node| stores.iter().any(|store| runs_with(store, other));
    let evicts = |(reference, usage): (Node, Use)| {
        matches!(usage, Use::Evicted)
            && (is_at_its_limit(reference, retainer, &stores, trend)
                || (reference.is_trimmed() && runs_with_store(reference)))
    };
    let is_limited = |store: &Store| store.target.guards().any(|test| is_limit(test, retainer, trend));
    let mut appends = stores.iter().filter(|store| store.subscripts().is_empty()).peekable();
    let is_a_ring = |store: &Store| {
        matches!(store.subscripts()[..], [index] if index.wraps_around()) && store.depth() == 1
    };
    if retainer.uses().any(evicts)
        || (appends.peek().is_some() && appends.all(is_limited))
        || (!stores.is_empty() && stores.iter().all(is_a_ring))
    {
        return Fate::Bounded(None);
    }
    // In training, a log that is averaged in every step is still only a log.
    let is_the_algorithm = |read: Node| {
        stores.iter().any(|store| {
            runs_with(store, read) && (trend.backwards() == 0 || feeds(case, read, store, &whole))
        })
    };
    if let Some(&read) =
        whole.iter().find(|&&read| is_the_algorithm(read) || is_trained_on(case, part, trend, read))
    {
        return Fate::ReadEachIteration(read);
    }
    let first_runs: Vec<Option<u64>> = whole.iter().map(|&read| first_run(case, part, read)).collect();
    let grew_after_use =
        first_runs.iter().flatten().any(|&tick| (trend.start.tick..trend.top.tick).contains(&tick));
    if let Some(read) = read_of_a_result(case, part, retainer, &stores, &whole) {
        return Fate::Gathered(read);
    }
    let comes_after = |(&read, first_run): (&Node<'a>, &Option<u64>)| {
        (first_run.is_some_and(|tick| tick > trend.top.tick) || follows_the_loop(case, part, retainer, read))
            .then_some(read)
    };
    whole
        .iter()
        .zip(&first_runs)
        .find_map(comes_after)
        .filter(|_| !grew_after_use)
        .map_or(Fate::Kept, Fate::Gathered)
}

/// Where the user's code goes through all of the tensors in the container.
pub fn whole_reads<'a>(case: &Case, part: &Part, retainer: &Retainer<'a>, stores: &[Store]) -> Vec<Node<'a>> {
    let whole = retainer.uses().filter(|(_, usage)| matches!(usage, Use::Whole)).map(|(read, _)| read);
    whole
        .filter(|&read| {
            !is_in_store(read, stores)
                && !is_handed_down(case, read, part)
                && !reads_only_other_fields(case, read, retainer, stores)
        })
        .collect()
}

/// Whether a read looks only at other fields than the one that the holder's path goes through.
fn reads_only_other_fields(case: &Case, read: Node, retainer: &Retainer, stores: &[Store]) -> bool {
    let Some((_, within)) = retainer.steps else { return false };
    let is_other = |field: Field, step: &Step| match (field, step) {
        (Field::Key(wanted) | Field::Attribute(wanted), Step::Key(key)) => wanted != key,
        // A property may read any attribute.
        (Field::Attribute(wanted), Step::Attribute { name, class }) => {
            wanted != name
                && case.defines_class(class)
                && case.sources.values().all(|source| source.functions(wanted).is_empty())
        }
        // The path does not say which item of a tuple it is.
        (Field::Position(position), Step::Item { .. }) => {
            let is_plain = |store: &Store| match store.value.form() {
                Form::Sequence(items) => items.get(position).is_some_and(|&it| Cut::Drop.is_needless_for(it)),
                _ => false,
            };
            !stores.is_empty() && stores.iter().all(is_plain)
        }
        _ => false,
    };
    match (read.field_picked(), read.fields_read(), within) {
        (Some(field @ Field::Key(_)), _, [first, ..]) => is_other(field, first),
        (_, Some(fields), [_, second, ..]) => fields.into_iter().all(|field| is_other(field, second)),
        _ => false,
    }
}

/// A comprehension around the line, if what holds the tensors is its result and that is put to use.
fn collecting_expression<'a>(
    case: &'a Case,
    part: &Part,
    retainer: Option<&Retainer<'a>>,
) -> Option<Node<'a>> {
    let loops = case
        .ledger
        .code
        .places(part.site.stack)
        .filter_map(|place| Some(case.sources.get(place.file)?.loops_at(place.line)));
    let loops: Vec<Loop> = loops.flatten().collect();
    let depth = loops.iter().rposition(|around| around.collects())?;
    let (collection, is_outermost) = (loops[depth].node, depth + 1 == loops.len());
    let target = collection.statement()?.assignment().map(|(target, _)| target);
    // In an outer loop, only a name that is bound anew lets the last iteration's result go.
    let is_replaced = target.is_some_and(|target| matches!(target.usage(), Use::Bound));
    let is_being_built = part.holder.is_none_or(|holder| matches!(holder.path.root, Root::Unnamed { .. }));
    let is_named =
        retainer.zip(target).is_some_and(|(retainer, target)| retainer.references.contains(&target));
    let is_its_result = match is_outermost {
        true => is_being_built || is_named,
        false => is_replaced && (is_named || (is_being_built && retainer.is_none())),
    };
    is_its_result.then_some(collection)
}

/// Whether the line is in a comprehension with a written number of turns, which has run only once.
pub fn is_filled_once(case: &Case, site: &Site) -> bool {
    let Some(statement) = case.statement(site.stack) else { return false };
    let turns = |over: Node| match over.form() {
        Form::Sequence(items) => Some(items.len() as u64),
        Form::Call(call) if call.name() == Some("range") => match call.arguments()[..] {
            [count] => count.integer(),
            _ => None,
        },
        _ => None,
    };
    let line = case.ledger.code.blame(site.stack).map_or(statement.line(), |place| place.line);
    let loops = statement.source.loops_at(line);
    loops.iter().any(|around| around.collects() && around.over.and_then(turns) == Some(site.allocations))
}

/// In `rows = gather()`, each call fills a container of its own, and the next call's result replaces it.
fn read_of_a_result<'a>(
    case: &Case,
    part: &Part,
    retainer: &Retainer,
    stores: &[Store],
    whole: &[Node<'a>],
) -> Option<Node<'a>> {
    let bindings = || retainer.uses().filter(|(_, usage)| matches!(usage, Use::Bound)).map(|(it, _)| it);
    let is_its_own = |store: &Store| {
        store.target.variable().is_some_and(|it| !it.is_parameter() && it.scope == store.target.scope())
    };
    let receives = |frame: &Node| frame.assignment().is_some() && bindings().any(|it| frame.contains(it));
    let call = case.statements_on(part.site.stack).find(receives)?;
    let is_inside = |store: &Store| is_its_own(store) && store.target.scope() != call.scope();
    let read = whole.iter().find(|read| read.scope() == call.scope() && call.precedes(**read));
    read.copied().filter(|_| !stores.is_empty() && stores.iter().all(is_inside))
}

fn is_in_store(read: Node, stores: &[Store]) -> bool {
    stores.iter().any(|store| store.value.contains(read))
}

/// Whether it is only passed to a function that was running while it grew.
fn is_handed_down(case: &Case, read: Node, part: &Part) -> bool {
    let callee = read.calls_around().next().and_then(|call| call.name());
    case.ledger.code.places(part.site.stack).any(|place| place.is_users && Some(place.function) == callee)
}

/// Whether `other` runs in every iteration that a store does.
fn runs_with(store: &Store, other: Node) -> bool {
    let guards: Vec<Node> = store.target.guards().collect();
    // What a `for` goes through is evaluated once, in the loop around it.
    let (turn, is_its_header) =
        (store.target.loop_statements().next(), |it: &Node| other.statement() == Some(*it));
    store.target.scope() == other.scope()
        && (turn == other.loop_statements().next()
            || turn == other.loop_statements().find(|it| !is_its_header(it)))
        && other.guards().all(|guard| guards.contains(&guard))
}

/// Whether each new item is computed from a read of the earlier ones, by the assignments in the loop.
fn feeds(case: &Case, read: Node, store: &Store, whole: &[Node]) -> bool {
    let Some(turn) = store.target.loop_statements().next() else { return false };
    // A function of the user's that is given the container may only look at its end.
    let callees = read.calls_around().next().map_or(Vec::new(), |call| case.callees(call));
    if !callees.is_empty() && !whole.iter().any(|inner| callees.contains(&inner.scope())) {
        return false;
    }
    let statements: Vec<Node> = turn.inwards().filter(|&node| node.statement() == Some(node)).collect();
    let mut derived: Vec<Node> = read.statement().into_iter().flat_map(Node::targets).collect();
    let mut followed = 0;
    while let Some(&value) = derived.get(followed) {
        let reads_it = |node: Node| node.own_parts().any(|part| part.text() == value.text());
        if reads_it(store.value) {
            return true;
        }
        for target in statements.iter().filter(|&&it| reads_it(it)).flat_map(|it| it.targets()) {
            if derived.iter().all(|known| known.text() != target.text()) {
                derived.push(target);
            }
        }
        followed += 1;
    }
    false
}

/// Whether nothing but the container's length decides if this eviction runs, and the length is not past it.
fn is_at_its_limit(eviction: Node, retainer: &Retainer, stores: &[Store], trend: &Trend) -> bool {
    let shared: Vec<Node> = stores.iter().flat_map(|store| store.target.guards()).collect();
    let own: Vec<Node> = eviction.guards().filter(|guard| !shared.contains(guard)).collect();
    !own.is_empty() && own.into_iter().all(|test| is_limit(test, retainer, trend))
}

/// Whether a test compares the container's length with something that it has not been seen to pass.
fn is_limit(test: Node, retainer: &Retainer, trend: &Trend) -> bool {
    let is_length = |side: &Node| {
        matches!(side.form(), Form::Call(call) if call.name() == Some("len"))
            && retainer.references.iter().any(|&reference| side.contains(reference))
    };
    let is_not_passed =
        |side: &Node| side.text().parse::<u64>().map_or(true, |limit| limit >= trend.run.rises);
    test.compared().is_some_and(|sides| sides.iter().any(is_length) && sides.iter().all(is_not_passed))
}

/// The sites under the statement of a read. A statement that allocates nothing is not seen to run.
fn sites_under<'a>(case: &Case, part: &Part<'a>, read: Node) -> Vec<&'a Site> {
    let (file, statement) = (case.file_of(read), read.statement().unwrap_or(read));
    let lines = statement.line()..=statement.last_line();
    let is_under = |site: &&Site| {
        case.ledger.code.places(site.stack).any(|place| lines.contains(&place.line) && place.file == file)
    };
    part.process.heaps.iter().flat_map(|heap| &heap.sites).filter(is_under).collect()
}

/// The tick at which the statement of a read first allocated.
fn first_run(case: &Case, part: &Part, read: Node) -> Option<u64> {
    sites_under(case, part, read).iter().map(|site| site.first_tick).min()
}

/// Whether a read ran all through the growth and went into the loss, as a penalty for each earlier task does.
fn is_trained_on(case: &Case, part: &Part, trend: &Trend, read: Node) -> bool {
    let middle = trend.start.tick.midpoint(trend.top.tick);
    let mut sites = sites_under(case, part, read);
    sites.retain(|site| {
        site.allocations >= trend.run.rises && (site.first_tick..site.last_tick).contains(&middle)
    });
    let was_differentiated = sites.iter().any(|site| site.used > 0);
    // The source is followed by name, which does not tell one entry of a dict from another.
    let leads_to_a_pass = read.field_picked().is_none() && may_reach_backward(read, false);
    trend.backwards() > 0 && !sites.is_empty() && (was_differentiated || leads_to_a_pass)
}

/// Whether a read stands after the loop that fills the container, in a function that runs once for each filling.
fn follows_the_loop(case: &Case, part: &Part, retainer: &Retainer, read: Node) -> bool {
    let frames: Vec<Node> = case.statements_on(part.site.stack).collect();
    let stores = retainer.uses().filter_map(|(reference, usage)| {
        matches!(usage, Use::Filled(Store { how: How::Added | How::Extended, .. })).then_some(reference)
    });
    let depth = frames.iter().position(|frame| frame.scope() == read.scope());
    let Some(filling) =
        depth.map(|depth| frames[depth]).or_else(|| stores.into_iter().find(|it| it.scope() == read.scope()))
    else {
        return false;
    };
    let renewals = retainer.uses().filter(|(reference, usage)| {
        matches!(usage, Use::Bound | Use::Emptied) && reference.precedes(filling)
    });
    let renewals: Vec<Node> =
        renewals.map(|(reference, _)| reference).filter(|it| it.scope() == read.scope()).collect();
    let around = filling
        .loop_statements()
        .take_while(|around| !renewals.iter().any(|&renewal| around.contains(renewal)));
    let is_called_once = depth.is_some_and(|depth| {
        frames[depth + 1..].iter().all(|caller| caller.loop_statements().next().is_none())
    });
    around.last().unwrap_or(filling).precedes(read) && (!renewals.is_empty() || is_called_once)
}
