//! The class of a C++ object, from the type information of the Itanium ABI. Any address may be asked about.

use crate::probe::{text, word};

#[derive(Clone, Copy)]
pub struct Class(usize);

impl Class {
    pub fn of(object: usize) -> Option<Class> {
        // An object starts with its vtable's address, and the word before a vtable points to its class.
        word(word(object, 0)?.checked_sub(8)?, 0).map(Class)
    }

    /// Such as `N3c1010TensorImplE`.
    pub fn mangled_name(self) -> Option<String> {
        text(word(self.0, 8)?)
    }

    /// Such as `TensorImpl`, with no namespaces and no template arguments.
    pub fn name(self) -> Option<String> {
        last_identifier(&self.mangled_name()?).map(str::to_owned)
    }

    /// Whether it, or a class on its line of first bases, has this mangled name.
    pub fn derives_from(self, base: &str) -> bool {
        const DEEPEST: usize = 8;
        std::iter::successors(Some(self), |class| class.first_base())
            .take(DEEPEST)
            .any(|class| class.mangled_name().as_deref() == Some(base))
    }

    fn first_base(self) -> Option<Class> {
        let offset = match Class::of(self.0)?.name()?.as_str() {
            "__si_class_type_info" => 16,
            "__vmi_class_type_info" => 24,
            _ => return None,
        };
        word(self.0, offset).map(Class)
    }
}

pub fn is_instance(object: usize, class: &str) -> bool {
    Class::of(object).is_some_and(|found| found.derives_from(class))
}

/// A nested name is `N`, and then identifiers that each follow their length.
fn last_identifier(mangled: &str) -> Option<&str> {
    let (mut rest, mut last) = (mangled.trim_start_matches(['*', 'N']), None);
    while let Some((length, after)) =
        rest.split_at_checked(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(0))
        && let Some((identifier, after)) =
            length.parse().ok().and_then(|length| after.split_at_checked(length))
    {
        (last, rest) = (Some(identifier), after);
    }
    last
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_their_namespaces_and_arguments() {
        assert_eq!(last_identifier("N5torch8autograd9generated12MulBackward0E"), Some("MulBackward0"));
        assert_eq!(last_identifier("N5torch8autograd7CppNodeIN6vision3RoiEEE"), Some("CppNode"));
        assert_eq!(last_identifier("*N12_GLOBAL__N_14WaitE"), Some("Wait"));
        assert_eq!(last_identifier("6Global"), Some("Global"));
        assert_eq!(last_identifier("99short"), None);
    }
}
