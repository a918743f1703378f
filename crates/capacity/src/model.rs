//! A process's modules as one tree: those that were seen to run, joined to those that a census found.

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use vramscope_ledger::{FoundModule, Process, Stack};
use vramscope_libraries::torch::WRAPPERS;
use vramscope_libraries::{Flag, Library, Setting};
use vramscope_report::Percent;

pub type ModuleId = usize;

/// PyTorch's own recursion fails long before this, so a longer chain of parents is a loop.
const DEEPEST: usize = 64;

/// A copy of a network, such as its moving average, has more than this share of the whole model's weights.
const LEAST_IN_COPY: Percent = Percent(33.0);

pub struct Module<'a> {
    pub class: &'a str,
    pub found: Option<&'a FoundModule>,
    pub parent: Option<ModuleId>,
    pub children: Vec<ModuleId>,
    /// Where it was first called from. `None` if it has not run.
    pub call: Option<Stack>,
    /// The repeated block that it is, or lies in.
    pub block: Option<ModuleId>,
    /// The outermost module around it.
    root: ModuleId,
    /// The number of parameters in it and all its descendants.
    pub size: u64,
    /// Its weight is a table that rows are looked up in.
    pub is_table: bool,
    /// It has a sibling of its own class.
    has_twin: bool,
    /// It and a twin are items of one list.
    is_listed: bool,
}

pub struct Weight {
    pub dims: Rc<[u64]>,
    pub is_trained: bool,
}

impl Weight {
    pub fn elements(&self) -> u64 {
        self.dims.iter().product()
    }
}

/// The modules that ran come first, under the ledger's own indices.
pub struct Model<'a> {
    pub modules: Vec<Module<'a>>,
}

impl<'a> Module<'a> {
    pub fn new(
        class: &'a str,
        found: Option<&'a FoundModule>,
        parent: Option<ModuleId>,
        call: Option<Stack>,
    ) -> Self {
        Module {
            class,
            found,
            parent,
            call,
            children: Vec::new(),
            block: None,
            root: 0,
            size: 0,
            is_table: found.is_some_and(|found| Flag::SparseLookups.of(&found.module).is_some()),
            has_twin: false,
            is_listed: false,
        }
    }

    pub fn name(&self) -> Option<&'a str> {
        self.found.filter(|found| found.module.parent.is_some()).map(|found| found.module.name.as_str())
    }

    pub fn flag(&self, flag: Flag) -> Option<bool> {
        flag.of(&self.found?.module)
    }

    pub fn tile_side(&self) -> Option<u64> {
        self.found?.module.tile_side
    }

    /// The library that defines its class.
    pub fn library(&self) -> Option<&'static Library> {
        Library::of_module(&self.found?.module.defined_in)
    }

    pub fn is_linear(&self) -> bool {
        !self.is_table && self.matrix().is_some_and(|dims| dims.len() == 2)
    }

    pub fn index(&self) -> Option<usize> {
        self.name()?.parse().ok()
    }

    pub fn weights(&self) -> impl Iterator<Item = Weight> + 'a {
        let parameters = self.found.into_iter().flat_map(|found| &found.module.parameters);
        parameters.map(|parameter| Weight {
            dims: parameter.dims.as_slice().into(),
            is_trained: parameter.requires_grad,
        })
    }

    /// The shape of its first parameter that has two dimensions or more.
    pub fn matrix(&self) -> Option<&'a [u64]> {
        self.found?.module.parameters.iter().map(|parameter| &parameter.dims[..]).find(|dims| dims.len() >= 2)
    }
}

impl<'a> Model<'a> {
    pub fn new(process: &'a Process) -> Model<'a> {
        let (mut modules, mut by_address) = (Vec::new(), FxHashMap::default());
        let mut shared = FxHashSet::default();
        for called in &process.operations.modules {
            // An address may have been another module's. FSDP gives a module a subclass of its own class.
            let found = (process.models.modules.get(&called.address))
                .filter(|found| found.module.class.ends_with(&called.class));
            if found.is_some() && *by_address.entry(called.address).or_insert(modules.len()) != modules.len()
            {
                shared.insert(called.address);
            }
            modules.push(Module::new(
                &called.class,
                found,
                called.caller.map(|id| id as usize),
                Some(called.stack),
            ));
        }
        let mut idle: Vec<&FoundModule> = process.models.modules.values().collect();
        idle.retain(|found| !by_address.contains_key(&found.module.address));
        idle.sort_by_key(|found| (found.module.name.len(), &found.module.name, found.module.address));
        for found in idle {
            by_address.insert(found.module.address, modules.len());
            modules.push(Module::new(&found.module.class, Some(found), None, None));
        }
        for module in &mut modules {
            // A module that several others call belongs to each of them in turn.
            let found = module.found.filter(|found| !shared.contains(&found.module.address));
            let owner = found.and_then(|found| by_address.get(&found.module.parent?).copied());
            module.parent = owner.or(module.parent);
        }
        for id in process.operations.modules_running("embedding") {
            modules[id as usize].is_table = true;
        }
        Model::of(modules)
    }

    /// Works out the rest from each module's parent.
    pub fn of(mut modules: Vec<Module<'a>>) -> Model<'a> {
        for id in 0..modules.len() {
            if let Some(parent) = modules[id].parent {
                modules[parent].children.push(id);
            }
        }
        let mut model = Model { modules };
        for id in 0..model.modules.len() {
            model.modules[id].root = model.lineage(id).last().unwrap_or(id);
        }
        model.find_twins();
        model.find_blocks();
        for id in 0..model.modules.len() {
            let own: u64 = model.modules[id].weights().map(|weight| weight.elements()).sum();
            for outer in model.lineage(id).collect::<Vec<_>>() {
                model.modules[outer].size += own;
            }
        }
        model
    }

    /// The module that owns each parameter, by the birth of its block. A tied one goes to the first.
    pub fn owners(&self) -> FxHashMap<u64, ModuleId> {
        let births = |(id, module): (ModuleId, &Module<'a>)| {
            module
                .found
                .into_iter()
                .flat_map(|found| found.births.iter().flatten())
                .map(move |&born| (born, id))
        };
        self.modules.iter().enumerate().rev().flat_map(births).collect()
    }

    /// The library whose model this module lies in, if that model declares the flag and nothing around it denies it.
    pub fn supporter(&self, id: ModuleId, flag: Flag) -> Option<&'static Library> {
        let declaring =
            || self.lineage(id).map(|id| &self.modules[id]).filter(|module| module.flag(flag).is_some());
        let is_denied = declaring().any(|module| module.flag(flag) == Some(false));
        declaring().find_map(Module::library).filter(|_| !is_denied)
    }

    /// The library of the largest model that loads its own weights in a type of the user's choice.
    pub fn library(&self) -> Option<&'static Library> {
        let ran = self.modules.iter().filter(|module| module.call.is_some());
        let libraries = ran.filter_map(|module| Some((module.size, module.library()?)));
        let loading = libraries.filter(|(_, library)| library.setting(Setting::LoadInHalf).is_some());
        loading.max_by_key(|&(size, _)| size).map(|(_, library)| library)
    }

    fn find_twins(&mut self) {
        let (mut classes, mut loops) = (FxHashMap::<_, u32>::default(), FxHashMap::<_, u32>::default());
        for module in &self.modules {
            *classes.entry((module.parent, module.class)).or_default() += 1;
            *loops.entry((module.parent, module.class, module.call)).or_default() += 1;
        }
        for module in self.modules.iter_mut().filter(|module| module.parent.is_some()) {
            module.has_twin = classes[&(module.parent, module.class)] > 1;
            // With no census, modules that one line calls in turn are taken for a list.
            let is_looped = module.found.is_none() && loops[&(module.parent, module.class, module.call)] > 1;
            module.is_listed = module.has_twin && (module.index().is_some() || is_looped);
        }
    }

    /// A block is the outermost module that is repeated, unless that is a stage or a network which holds a list of blocks.
    fn find_blocks(&mut self) {
        let is_repeated = |id: ModuleId| self.modules[id].has_twin && !self.modules[id].children.is_empty();
        let lists_blocks = |id: ModuleId| {
            self.modules[id].children.iter().any(|&child| is_repeated(child) && self.modules[child].is_listed)
        };
        let is_list = |id: ModuleId| {
            self.modules[id].children.iter().all(|&child| self.modules[child].index().is_some())
        };
        let above_lists: FxHashSet<ModuleId> =
            (0..self.modules.len()).filter(|&id| lists_blocks(id)).flat_map(|id| self.lineage(id)).collect();
        let is_block: Vec<bool> = (0..self.modules.len())
            .map(|id| {
                let holds_list =
                    self.modules[id].children.iter().any(|&child| is_list(child) && lists_blocks(child));
                let is_network = !self.modules[id].is_listed && above_lists.contains(&id);
                is_repeated(id) && !lists_blocks(id) && !holds_list && !is_network
            })
            .collect();
        for id in 0..self.modules.len() {
            self.modules[id].block = self.lineage(id).filter(|&outer| is_block[outer]).last();
        }
    }

    /// The module, its parent, and so on.
    pub fn lineage(&self, id: ModuleId) -> impl Iterator<Item = ModuleId> {
        std::iter::successors(Some(id), |&inner| self.modules[inner].parent).take(DEEPEST)
    }

    pub fn root(&self, id: ModuleId) -> ModuleId {
        self.modules[id].root
    }

    /// The variable or attribute that a model was found under, or else its class.
    pub fn variable(&self, root: ModuleId) -> String {
        let name = self.modules[root].found.map(|found| found.module.name.as_str());
        name.filter(|name| !["", "self"].contains(name)).unwrap_or(self.own_class(root)).into()
    }

    pub fn block(&self, module: Option<ModuleId>) -> Option<ModuleId> {
        self.modules[module?].block
    }

    /// The class that the user wrote, if this module only wraps another.
    pub fn own_class(&self, id: ModuleId) -> &'a str {
        let is_wrapped =
            |&child: &ModuleId| self.modules[child].name().is_some_and(|name| WRAPPERS.contains(&name));
        let inward = std::iter::successors(Some(id), |&outer| {
            self.modules[outer].children.iter().copied().find(is_wrapped)
        });
        self.modules[inward.take(DEEPEST).last().unwrap_or(id)].class
    }

    /// Whether it is still to be run by the model at `root`. A copy of a network that has run, such as its moving
    /// average, is taken not to be.
    pub fn is_waiting(&self, id: ModuleId, root: ModuleId) -> bool {
        let is_copy = |outer: ModuleId| {
            let module = &self.modules[outer];
            let is_original =
                |twin: ModuleId| self.modules[twin].call.is_some() && self.modules[twin].size == module.size;
            let is_most = module.size > LEAST_IN_COPY.of(self.modules[root].size);
            is_most
                && module.call.is_none()
                && module.block.is_none()
                && !module.is_listed
                && self.twins(outer).any(is_original)
        };
        self.root(id) == root && !self.lineage(id).any(is_copy)
    }

    /// The blocks of the same list and class as this one, itself included.
    pub fn twins(&self, block: ModuleId) -> impl Iterator<Item = ModuleId> {
        let Module { parent, class, .. } = self.modules[block];
        let siblings = parent.map_or(&[][..], |parent| &self.modules[parent].children);
        siblings.iter().copied().filter(move |&sibling| self.modules[sibling].class == class)
    }

    /// The module that is to `twin` what `module` is to its own block.
    pub fn counterpart(&self, module: ModuleId, twin: ModuleId) -> ModuleId {
        let inward: Vec<ModuleId> =
            self.lineage(module).take_while(|&id| Some(id) != self.modules[module].block).collect();
        inward.iter().rev().fold(twin, |outer, &id| {
            let mut children = self.modules[outer].children.iter().copied();
            children.find(|&child| self.modules[child].name() == self.modules[id].name()).unwrap_or(outer)
        })
    }

    /// Such as `model.layers.*.mlp`. A module that has no name in a parent counts as a part of the nearest caller
    /// that has one, and otherwise goes by its class.
    pub fn folded_name(&self, id: ModuleId) -> String {
        let id = self.lineage(id).find(|&outer| self.modules[outer].name().is_some()).unwrap_or(id);
        let named: Vec<&Module> = self
            .lineage(id)
            .map(|id| &self.modules[id])
            .take_while(|module| module.name().is_some())
            .collect();
        let Some(outermost) = named.last() else { return self.modules[id].class.into() };
        // A bare index says nothing, so it gets its list's class before it.
        let list = outermost.index().and(outermost.parent).map(|list| self.modules[list].class);
        let steps =
            named.iter().rev().filter_map(|module| if module.is_listed { Some("*") } else { module.name() });
        let path: Vec<&str> = list.into_iter().chain(steps).filter(|step| !WRAPPERS.contains(step)).collect();
        if path.is_empty() { self.modules[id].class.into() } else { path.join(".") }
    }

    /// Each output layer, with the size of its vocabulary: it has the shape of an embedding table.
    pub fn heads(&self) -> Vec<(ModuleId, u64)> {
        let is_table = |module: &&Module| module.is_table;
        let tables: Vec<&[u64]> = self.modules.iter().filter(is_table).filter_map(Module::matrix).collect();
        let layers = self.modules.iter().enumerate().filter(|(_, m)| m.block.is_none() && !is_table(m));
        let head = |(id, module): (ModuleId, &Module)| match *module.matrix()? {
            [rows, columns] if rows > columns && tables.iter().any(|table| table[0] == rows) => {
                Some((id, rows))
            }
            _ => None,
        };
        layers.filter_map(head).collect()
    }
}
