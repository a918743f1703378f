//! IPython keeps every cell's result, under names that the user never wrote.

use rustc_hash::FxHashMap;
use vramscope_wire::census::Root;

use super::roots::Name;
use crate::inert::{Object, Pause};

const LATEST: [&str; 3] = ["_", "__", "___"];
/// Each of these leads to every output, by a path that says less.
const SHELL: [&str; 5] = ["Out", "_oh", "get_ipython", "exit", "quit"];

pub struct Notebook<'s> {
    /// `Out[n]`, and then the latest results.
    outputs: Vec<(String, Object<'s>)>,
}

impl<'s> Notebook<'s> {
    pub fn find(pause: &'s Pause) -> Option<Notebook<'s>> {
        let of_main = |name| pause.global("__main__", name);
        of_main("get_ipython")?;
        let numbered =
            |(number, result): (Object, Object<'s>)| Some((format!("Out[{}]", number.integer()?), result));
        let latest = LATEST.into_iter().filter_map(|name| Some((name.to_owned(), of_main(name)?)));
        Some(Notebook { outputs: of_main("_oh")?.entries().filter_map(numbered).chain(latest).collect() })
    }

    /// The user's own names, then outputs, then the last traceback, whose frames lead into the shell.
    pub fn in_rounds(&self, names: Vec<Name<'s>>) -> Vec<Vec<Name<'s>>> {
        let (mut own, mut traceback, mut shell) = (Vec::new(), Vec::new(), Vec::new());
        for name in names {
            match &name.root() {
                Root::Global { module, .. } if module == "sys" => traceback.push(name),
                Root::Global { name: variable, module, .. }
                    if module == "__main__" && is_shells(variable) =>
                {
                    shell.push(name)
                }
                _ => own.push(name),
            }
        }
        let output = |(name, object): &(String, Object<'s>)| {
            Name::new(
                Root::Global { name: name.clone(), module: "__main__".into(), file: String::new() },
                *object,
            )
        };
        vec![own, self.outputs.iter().map(output).collect(), traceback, shell]
    }

    /// Deleting a name frees nothing while these are left.
    pub fn aliases<'n>(&self, names: impl Iterator<Item = &'n Name<'s>>) -> FxHashMap<Root, Vec<String>>
    where
        's: 'n,
    {
        let mut by_object = FxHashMap::<Object, Vec<&String>>::default();
        self.outputs.iter().for_each(|(output, object)| by_object.entry(*object).or_default().push(output));
        let others = |name: &Name<'s>| {
            let (outputs, root) = (by_object.get(&name.object)?, name.root());
            let others =
                outputs.iter().copied().filter(|&output| root.variable() != Some(output)).cloned().collect();
            Some((root, others))
        };
        names.filter_map(others).collect()
    }
}

fn is_shells(variable: &str) -> bool {
    let is_numbered = variable.strip_prefix('_').is_some_and(|number| number.parse::<u64>().is_ok());
    is_numbered || LATEST.contains(&variable) || SHELL.contains(&variable)
}
