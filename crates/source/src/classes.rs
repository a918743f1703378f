//! What the classes of one file derive from.

use crate::{Node, Source};

impl Source {
    /// The ancestors of a method's class that this file does not define, by their last names.
    pub fn foreign_bases<'a>(&'a self, method: Node<'a>) -> Vec<&'a str> {
        let (mut classes, mut foreign) = (Vec::from_iter(method.class()), Vec::new());
        let mut next = 0;
        while let Some(&class) = classes.get(next) {
            let names =
                self.identifiers(class).into_iter().filter(|word| word.is_field("class_definition", "name"));
            let bases =
                names.filter_map(|name| name.parent()?.field("superclasses")).flat_map(Node::children);
            for (base, name) in bases.filter_map(|base| Some((base, base.last_name()?))) {
                if !base.is("identifier") || !self.defines_class(name) {
                    foreign.push(name);
                } else if !classes.contains(&name) {
                    classes.push(name);
                }
            }
            next += 1;
        }
        foreign
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bases_are_followed_through_the_files_own_classes() {
        let source = Source::parse(
            "class Base(nn.Module): pass\n\
             class Module(Module): pass\n\
             class Net(Base, Mixin):\n  def run(self): pass\n\
             class Solver(Module):\n  def run(self): pass\n\
             def run(): pass\n",
        );
        let bases: Vec<_> = source.functions("run").into_iter().map(|it| source.foreign_bases(it)).collect();
        assert_eq!(bases, [vec!["Mixin", "Module"], vec![], vec![]]);
    }
}
