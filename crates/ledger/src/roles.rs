//! What a block is for, as far as its stack shows. A census knows better, and corrects this.

use vramscope_libraries::Purpose;
use vramscope_terms::Role;

use crate::{Code, Stack};

/// cuBLAS workspaces come from the caching allocator in these sizes, by card.
pub(crate) const WORKSPACE_SIZES: [u64; 3] = [8_519_680, 32 << 20, 1 << 20];

const ROLES: [(Purpose, Role); 4] = [
    (Purpose::MakesOptimizerState, Role::OptimizerState),
    (Purpose::MakesCommunicationBuffers, Role::Communication),
    (Purpose::MakesParameters, Role::Parameter),
    (Purpose::MakesInputs, Role::Input),
];

/// The innermost frame that says anything decides.
pub(crate) fn from_stack(code: &Code, stack: Stack) -> Role {
    let role = code.places(stack).find_map(|place| ROLES.iter().find(|(purpose, _)| place.is_for(*purpose)));
    role.map_or(Role::default(), |&(_, role)| role)
}
