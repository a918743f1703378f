//! What the analysis must be told about installed libraries.
//!
//! Every answer is optional. A call with no answer is taken to do anything with its arguments.

use crate::Call;

pub trait Library {
    /// What a call does, by the name that it was imported under, such as `torch.nn.functional.relu`.
    /// A method of an [`Effect::Object`] is named like `torch.optim.SGD().step`.
    fn function(&self, name: &str, call: Call) -> Option<Effect>;
    fn tensor_method(&self, name: &str, call: Call) -> Option<Operation>;
    /// The outer `None` means that tensors have no such attribute.
    fn tensor_attribute(&self, name: &str) -> Option<Option<Operation>>;
    /// Whether this is the base class of all models.
    fn is_model_class(&self, name: &str) -> bool;
    fn model_method(&self, name: &str, call: Call) -> Option<ModelMethod>;
    /// Whether a decorator passes arguments and results on without looking at them.
    fn is_transparent(&self, decorator: &str) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Operation(Operation),
    /// It writes its arguments to a file.
    Saves,
    /// It copies the tensors of its argument into its own.
    Restores,
    /// It makes a model that does this operation when it is called.
    Layer(Option<Operation>),
    /// It makes a model that calls its arguments in turn.
    Pipeline,
    /// It makes a list of what its argument holds.
    List,
    /// It calls the methods of its arguments, and reads no attribute that the user's classes add.
    Runs,
    /// The same, and its result's methods can be asked about by name.
    Object,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ModelMethod {
    /// It returns the model, as `eval` does.
    Itself,
    /// It neither calls the user's methods nor hands out what the user's code has stored.
    Inert,
    /// It calls the user's method of this name.
    Calls(&'static str),
    /// It sets the attribute that its first argument names.
    SetsAttribute,
    Restores,
    /// See [`Effect::Runs`].
    Runs,
}

/// An operation on tensors that keeps none of them, and whose result depends only on their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operation {
    /// How the result comes from the first operand. Absent where it is a plain number.
    pub link: Option<Link>,
    pub gives: Gives,
    /// It writes to its first operand.
    pub in_place: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gives {
    Tensor,
    /// A tensor of no dimensions.
    Scalar,
    /// A NumPy array.
    Array,
    /// A tuple of tensors.
    Several,
    /// A tensor, an array, a number or a tuple of them.
    Unknown,
    Number,
}

/// How one value comes from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    /// It is the same object.
    Same,
    /// It may share the memory, and it continues the autograd graph.
    View,
    /// It shares the memory, and has no graph.
    Detached,
    /// The same, and PyTorch does not count writes through it.
    Untracked,
    /// It has new memory, and continues the graph.
    Computed,
    /// It has new memory and no graph, as the result of a comparison has.
    Discrete,
}

impl Link {
    pub fn shares_memory(self) -> bool {
        !matches!(self, Link::Computed | Link::Discrete)
    }
}
