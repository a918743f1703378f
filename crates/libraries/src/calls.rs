//! What a library's functions do with their arguments.
//!
//! The proofs that an edit is safe allow only the calls that are listed. So a row is a promise: the function keeps
//! none of its arguments, and its result does not depend on whether they need gradients or share memory. A row
//! for a tensor's method must also hold for NumPy's method of that name.

use crate::Library;

/// What stands before the last dot, the names after it, and what each does.
///
/// `Tensor` stands for a tensor's methods, and `Module` for those of every model. The methods of a
/// [`Behaviour::Object`] come under `module.Class()`, or `module.*()` for all the classes of a module.
pub type Calls = (&'static [&'static str], &'static str, Behaviour);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Behaviour {
    /// It gives a new tensor.
    Computes,
    /// The same, unless it is asked to work in place. That flag has this position after the input.
    Activates(usize),
    /// It may give its input back, and can be asked to work in place.
    DropsOut(usize),
    /// It gives a new tensor, which is a scalar unless a dimension is named.
    Reduces,
    /// It gives a scalar, or with more arguments a tensor or a tuple.
    Selects,
    /// It gives a scalar, unless it is given a `reduction`.
    Loss,
    /// It gives a tuple of new tensors.
    ComputesSeveral,
    /// It gives something new that need not be a tensor.
    ComputesAnything,
    /// It gives a new tensor that has no graph.
    Discrete,
    /// It gives Python's own numbers, perhaps in lists.
    GivesList,
    /// It gives a number, a shape or nothing.
    Reads,
    /// It gives a tensor that may share its input's memory.
    Views,
    /// It gives a tuple of those.
    Splits,
    Detaches,
    /// It gives a tensor on the same memory whose changes PyTorch does not count.
    Untracks,
    /// The same, as a NumPy array.
    GivesArray,
    /// It changes its first argument, and gives that back.
    Writes,
    /// It writes its arguments to a file.
    Saves,
    /// It copies the tensors that it is given into its own.
    Restores,
    /// It makes a model that does this when it is called.
    Layer(&'static Behaviour),
    /// It makes a model that calls its arguments in turn.
    Pipeline,
    /// It makes a list of what its argument holds.
    List,
    /// It calls the methods of its arguments, and reads no attribute that the user's classes add.
    Runs,
    /// The same, and the methods of its result have rows of their own.
    Object,
    /// It makes a decorator or a context manager that only switches a mode.
    Mode,
    /// It is the base class of all models.
    ModelClass,
    /// A model's method that gives the model back.
    Itself,
    /// A model's method that calls none of the user's, and hands out only parameters or copies.
    Inert,
    /// A model's method that calls the user's method of this name.
    Calls(&'static str),
    /// A model's method that sets the attribute which its first argument names.
    SetsAttribute,
}

impl Behaviour {
    /// `name` is as it was imported, such as `torch.nn.functional.relu`.
    pub fn of(name: &str) -> Option<Behaviour> {
        let (owner, name) = name.rsplit_once('.')?;
        let any_class = owner.strip_suffix("()").and_then(|class| class.rsplit_once('.'));
        let is_owner = |known: &&str| {
            *known == owner || any_class.is_some_and(|(module, _)| known.strip_suffix(".*()") == Some(module))
        };
        let mut rows = Library::all().iter().flat_map(|library| library.calls);
        let row = rows
            .find(|(owners, names, _)| owners.iter().any(is_owner) && names.split(' ').any(|it| it == name));
        row.map(|&(.., behaviour)| behaviour)
    }
}
