//! Python objects by address, with no reference counting: a count written in a forked worker copies its page.

use std::ffi::{CStr, c_int, c_ulong, c_void};
use std::hash::{Hash, Hasher};

use vramscope_internals::numpy;
use vramscope_internals::python::{self, Attributes};
use vramscope_wire::census::Length;

use super::cpython::{self as c, Address, Getter, Header, Member};
use super::{Pause, self_test};

const LONGEST_TEXT: usize = 4096;

impl Pause {
    /// # Safety
    /// `address` is an object that something alive refers to.
    pub(super) unsafe fn object(&self, address: Address) -> Object<'_> {
        Object { address, pause: self }
    }

    /// `sys.modules`, by name.
    pub fn modules(&self) -> impl Iterator<Item = (Object<'_>, Object<'_>)> {
        // SAFETY: the interpreter keeps that dict.
        unsafe { self.object(c::PyImport_GetModuleDict()) }.entries()
    }

    /// A global of a module that has been imported.
    pub fn global(&self, module: &str, name: &str) -> Option<Object<'_>> {
        self.modules().find(|(found, _)| found.is_text(module))?.1.attribute(name)
    }

    /// The objects that the collector tracks, roughly newest first.
    pub fn tracked(&self) -> Vec<Object<'_>> {
        // SAFETY: the GIL is held, and nothing is made or freed before the list is complete.
        let all = self_test::generations(self).into_iter().flat_map(|lists| unsafe { lists.objects() });
        // An object whose count is 0 is being freed by a thread that let go of the GIL halfway.
        let objects = all.take_while(|_| self.step()).map(|address| Object { address, pause: self });
        objects.filter(|object| object.references() > 0).collect()
    }
}

/// The classes of CPython's own that are treated apart. A class of the job's that has the same name is not one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Builtin {
    Cell,
    Frame,
    Function,
    /// Or a coroutine.
    Generator,
    Method,
    Traceback,
}

/// An object that lives at least as long as the [`Pause`] that it came from.
#[derive(Clone, Copy)]
pub struct Object<'s> {
    address: Address,
    pub pause: &'s Pause,
}

impl PartialEq for Object<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

impl Eq for Object<'_> {}

impl Hash for Object<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.address.hash(state);
    }
}

impl<'s> Object<'s> {
    pub fn address(self) -> usize {
        self.address
    }

    /// Something that this object keeps, unless `address` is null.
    pub(super) fn part(self, address: Address) -> Option<Object<'s>> {
        (address != 0).then_some(Object { address, ..self })
    }

    fn is(self, address: *const u8) -> bool {
        self.address == address as usize
    }

    pub fn references(self) -> u32 {
        // SAFETY: the object is alive.
        unsafe { (*(self.address as *const Header)).references }
    }

    pub fn class(self) -> Object<'s> {
        // SAFETY: the object is alive, and keeps its class.
        Object { address: unsafe { (*(self.address as *const Header)).class }, ..self }
    }

    /// Of a class. C classes give their module too.
    pub fn name(self) -> String {
        // SAFETY: it is a live class.
        let name = if self.is_class() { unsafe { python::class_name(self.address) } } else { c"" };
        name.to_string_lossy().into()
    }

    fn has_flag(self, flag: c_ulong) -> bool {
        // SAFETY: the class is alive.
        unsafe { c::PyType_GetFlags(self.class().address) & flag != 0 }
    }

    fn is_class_with(self, flag: c_ulong) -> bool {
        // SAFETY: it is a live class.
        self.is_class() && unsafe { c::PyType_GetFlags(self.address) } & flag != 0
    }

    pub fn builtin(self) -> Option<Builtin> {
        let classes = [
            (&raw const c::PyCell_Type, Builtin::Cell),
            (&raw const c::PyCoro_Type, Builtin::Generator),
            (&raw const c::PyFrame_Type, Builtin::Frame),
            (&raw const c::PyFunction_Type, Builtin::Function),
            (&raw const c::PyGen_Type, Builtin::Generator),
            (&raw const c::PyMethod_Type, Builtin::Method),
            (&raw const c::PyTraceBack_Type, Builtin::Traceback),
        ];
        classes.into_iter().find(|&(class, _)| self.class().is(class)).map(|(_, builtin)| builtin)
    }

    /// Whether it can refer to other objects.
    pub fn is_container(self) -> bool {
        self.is_traversable() || self.array_base().is_some()
    }

    fn is_traversable(self) -> bool {
        // A built-in class is of a container class, `type`, and yet must not be traversed.
        self.has_flag(c::COLLECTED) && (!self.is_class() || self.is_heap_class())
    }

    /// The object whose memory it uses, if it is a NumPy array.
    pub fn array_base(self) -> Option<Object<'s>> {
        // SAFETY: the object is alive, and no Python code can make a class that is not a heap class.
        self.part((!self.class().is_heap_class()).then(|| unsafe { numpy::base(self.address) })??)
    }

    pub fn is_class(self) -> bool {
        self.has_flag(c::CLASS)
    }

    pub fn is_heap_class(self) -> bool {
        self.is_class_with(c::HEAP_CLASS)
    }

    pub fn is_dict(self) -> bool {
        self.has_flag(c::DICT)
    }

    pub fn is_tuple(self) -> bool {
        self.has_flag(c::TUPLE)
    }

    pub fn is_exception(self) -> bool {
        self.has_flag(c::EXCEPTION)
    }

    fn is_instance_of(self, class: *const u8) -> bool {
        // SAFETY: both are live classes.
        unsafe { c::PyType_IsSubtype(self.class().address, class as usize) != 0 }
    }

    pub fn is_module(self) -> bool {
        self.is_instance_of(&raw const c::PyModule_Type)
    }

    pub fn is_instance(self, class: Object) -> bool {
        class.is_class() && self.is_instance_of(class.address as *const u8)
    }

    /// Of a class: itself, and the bases whose fields its instances have.
    pub fn bases(self) -> impl Iterator<Item = Object<'s>> {
        // SAFETY: each is a live class.
        let base = |class: &Object<'s>| class.part(unsafe { c::PyType_GetSlot(class.address, c::SLOT_BASE) });
        std::iter::successors(Some(self).filter(|class| class.is_class()), base)
    }

    fn slot(self, slot: c_int) -> usize {
        // SAFETY: it is a live class.
        if self.is_class() { unsafe { c::PyType_GetSlot(self.address, slot) } } else { 0 }
    }

    /// Of a class: whether it has `__del__`, or the same in C.
    pub fn has_finalizer(self) -> bool {
        self.slot(c::SLOT_FINALIZE) != 0 || self.slot(c::SLOT_DEL) != 0
    }

    /// Of a class: the nearest base that frees its instances in another way than `python_class` does.
    pub fn native_base(self, python_class: Object) -> Option<Object<'s>> {
        self.bases().find(|base| base.slot(c::SLOT_DEALLOC) != python_class.slot(c::SLOT_DEALLOC))
    }

    pub fn has_weak_reference(self) -> bool {
        // `type` itself says where a class keeps the offset of that list.
        let mut members =
            Object { address: &raw const c::PyType_Type as Address, ..self }.table::<Member>(c::SLOT_MEMBERS);
        // SAFETY: a member's name is terminated, and this one is a `Py_ssize_t` inside every class.
        // The offset that it holds is 0, or that of a pointer in each instance.
        unsafe {
            let member = members.find(|member| CStr::from_ptr(member.name) == c"__weakrefoffset__");
            member.is_none_or(|member| {
                let offset = *((self.class().address + member.offset) as *const isize);
                offset != 0 && *(self.address.wrapping_add_signed(offset) as *const Address) != 0
            })
        }
    }

    /// Of a class: the entries of one of its tables, each of which begins with its name.
    fn table<T: 's>(self, slot: c_int) -> impl Iterator<Item = &'s T> {
        // SAFETY: it is a live class, and such a table ends with an entry that has no name.
        unsafe {
            let first = if self.is_class() { c::PyType_GetSlot(self.address, slot) } else { 0 } as *const T;
            let entries = (0..).map_while(move |index| first.as_ref().map(|_| first.add(index)));
            entries.take_while(|entry| *entry.cast::<usize>() != 0).map(|entry| &*entry)
        }
    }

    /// Of a class: its getters that are written in C, by name.
    pub(super) fn getters(self) -> impl Iterator<Item = (&'s CStr, &'s Getter)> {
        // SAFETY: the name is terminated.
        self.table::<Getter>(c::SLOT_GETTERS).map(|getter| (unsafe { CStr::from_ptr(getter.name) }, getter))
    }

    /// Of a list, tuple, dict, set or deque. Unlike `len()` it never calls a subclass's method.
    pub fn length(self) -> Option<Length> {
        let is_set = || {
            [&raw const c::PySet_Type, &raw const c::PyFrozenSet_Type]
                .into_iter()
                .any(|set| self.is_instance_of(set))
        };
        // SAFETY: each function gets the kind of object that it takes.
        let items = unsafe {
            match () {
                _ if self.has_flag(c::LIST) => c::PyList_Size(self.address),
                _ if self.is_tuple() => c::PyTuple_Size(self.address),
                _ if self.is_dict() => c::PyDict_Size(self.address),
                _ if is_set() => c::PySet_Size(self.address),
                _ => return self.deque_length(),
            }
        };
        Some(Length { items: items as u64, bound: None })
    }

    fn deque_length(self) -> Option<Length> {
        let is_deque = |class: &Object| {
            // SAFETY: it is a live class. Python code cannot make an immutable one, so this is the real deque.
            let name = unsafe { python::class_name(class.address) };
            class.is_class_with(c::IMMUTABLE_CLASS) && name == c"collections.deque"
        };
        let (_, getter) =
            self.class().bases().find(is_deque)?.getters().find(|(name, _)| *name == c"maxlen")?;
        // SAFETY: it is a deque, which counts its items in its header. The getter returns `None` or a new `int`.
        unsafe {
            let bound = getter.get?(self.address, getter.closure);
            let number = self.part(bound).and_then(Object::integer);
            c::Py_DecRef(bound);
            c::PyErr_Clear();
            Some(Length {
                items: (*(self.address as *const Header)).items as u64,
                bound: number.map(|number| number as u64),
            })
        }
    }

    /// The length of a `str` or `bytes`.
    pub fn text_length(self) -> Option<usize> {
        // SAFETY: each function gets the kind of object that it takes.
        let length = unsafe {
            match () {
                _ if self.has_flag(c::TEXT) => c::PyUnicode_GetLength(self.address),
                _ if self.has_flag(c::BYTES) => c::PyBytes_Size(self.address),
                _ => return None,
            }
        };
        usize::try_from(length).ok()
    }

    fn characters(self) -> Option<impl ExactSizeIterator<Item = char>> {
        let length = self.has_flag(c::TEXT).then(|| self.text_length())??;
        // SAFETY: it is a string of that length.
        let at = move |index: usize| unsafe { c::PyUnicode_ReadChar(self.address, index as isize) };
        Some((0..length).map(move |index| char::from_u32(at(index)).unwrap_or('\u{fffd}')))
    }

    /// Of a `str`. Asking CPython for UTF-8 would leave a copy in the object.
    pub fn text(self) -> Option<String> {
        Some(self.characters()?.take(LONGEST_TEXT).collect())
    }

    /// Whether it is a `str` that equals this ASCII one.
    pub fn is_text(self, text: &str) -> bool {
        self.characters().is_some_and(|own| own.len() == text.len() && own.eq(text.chars()))
    }

    pub fn starts_with(self, prefix: &str) -> bool {
        self.characters().is_some_and(|mut own| prefix.chars().all(|wanted| own.next() == Some(wanted)))
    }

    /// Whether it is a `str`, and not one of Python's own names, such as `__spec__`.
    pub fn is_plain_name(self) -> bool {
        let is_special = || {
            self.text().is_some_and(|name| name.len() > 4 && name.starts_with("__") && name.ends_with("__"))
        };
        self.characters().is_some_and(|mut all| all.next() != Some('_') || !is_special())
    }

    pub fn is_none(self) -> bool {
        self.is(&raw const c::_Py_NoneStruct)
    }

    pub fn flag(self) -> Option<bool> {
        let is_true = self.is(&raw const c::_Py_TrueStruct);
        (is_true || self.is(&raw const c::_Py_FalseStruct)).then_some(is_true)
    }

    /// Of exactly an `int`.
    pub fn integer(self) -> Option<i64> {
        let mut overflow = 0;
        // SAFETY: it is one.
        let read = || unsafe { c::PyLong_AsLongAndOverflow(self.address, &mut overflow) };
        self.class().is(&raw const c::PyLong_Type).then(read).filter(|_| overflow == 0)
    }

    /// Of exactly a `float`.
    pub fn float(self) -> Option<f64> {
        // SAFETY: it is one.
        self.class().is(&raw const c::PyFloat_Type).then(|| unsafe { c::PyFloat_AsDouble(self.address) })
    }

    /// Of a list or a tuple.
    pub fn item(self, index: usize) -> Option<Object<'s>> {
        // SAFETY: each function gets the kind of object that it takes, and an index that it has.
        let item = unsafe {
            match isize::try_from(index).ok()? {
                at if self.has_flag(c::LIST) && at < c::PyList_Size(self.address) => {
                    c::PyList_GetItem(self.address, at)
                }
                at if self.is_tuple() && at < c::PyTuple_Size(self.address) => {
                    c::PyTuple_GetItem(self.address, at)
                }
                _ => 0,
            }
        };
        self.part(item)
    }

    pub fn items(self) -> impl Iterator<Item = Object<'s>> {
        (0..).map_while(move |index| self.pause.step().then(|| self.item(index))?)
    }

    /// A dict's keys and values. Anything else has none.
    pub fn entries(self) -> impl Iterator<Item = (Object<'s>, Object<'s>)> {
        let (mut position, is_dict) = (0, self.is_dict());
        std::iter::from_fn(move || {
            let (mut key, mut value) = (0, 0);
            (is_dict && self.pause.step()).then_some(())?;
            // SAFETY: it is a dict, which does not change meanwhile and keeps what it hands out.
            let has_more = unsafe { c::PyDict_Next(self.address, &mut position, &mut key, &mut value) } != 0;
            has_more.then(|| self.part(key).zip(self.part(value)))?
        })
    }

    /// Of a dict. It searches, because a look-up could call a key's `__eq__`.
    pub fn get(self, key: &str) -> Option<Object<'s>> {
        self.entries().find(|(found, _)| found.is_text(key)).map(|(_, value)| value)
    }

    fn stored_attributes(self) -> Attributes {
        match self.pause.reads_attributes {
            // SAFETY: the object is alive, the GIL is held, and the layout has passed its test.
            true => unsafe { self.pause.layout.attributes(self.address) },
            false => Attributes::None,
        }
    }

    /// Its `__dict__`, if it has been given one.
    pub fn namespace(self) -> Option<Object<'s>> {
        match self.stored_attributes() {
            Attributes::Dict(dict) => self.part(dict),
            // A module's globals are what a walk starts from, and need no layout.
            _ if !self.pause.reads_attributes && self.is_module() => {
                // SAFETY: it is a module.
                self.part(unsafe { c::PyModule_GetDict(self.address) })
            }
            _ => None,
        }
    }

    /// What `vars()` would show.
    pub fn attributes(self) -> impl Iterator<Item = (Object<'s>, Object<'s>)> {
        // SAFETY: those words are inside the object and its class's keys.
        let read = move |at: usize| self.part(unsafe { *(at as *const Address) });
        let shared =
            self.stored_attributes().slots().filter_map(move |(key, value)| read(key).zip(read(value)));
        shared.chain(self.namespace().into_iter().flat_map(Object::entries))
    }

    /// Its own, never a property's or its class's.
    pub fn attribute(self, name: &str) -> Option<Object<'s>> {
        self.attributes().find(|(found, _)| found.is_text(name)).map(|(_, value)| value)
    }

    /// The name of the `__slots__` entry that holds `value`.
    pub fn slot_of(self, value: Object) -> Option<String> {
        let mut members = self.class().bases().flat_map(|class| class.table::<Member>(c::SLOT_MEMBERS));
        // SAFETY: a member's offset is inside every instance of its class, and its name is terminated.
        unsafe {
            let holds = |member: &&Member| {
                member.kind == c::OBJECT_MEMBER
                    && *((self.address + member.offset) as *const Address) == value.address
            };
            members.find(holds).map(|member| CStr::from_ptr(member.name).to_string_lossy().into())
        }
    }

    /// Calls `visit` with each object that it refers to, until that returns false. Returns whether it got through.
    pub fn referents(self, mut visit: impl FnMut(Object<'s>) -> bool) -> bool {
        type Visit<'a> = &'a mut dyn FnMut(Address) -> bool;
        unsafe extern "C-unwind" fn step(referent: Address, visit: *mut c_void) -> c_int {
            // SAFETY: `visit` is the closure below.
            c_int::from(!unsafe { (*visit.cast::<Visit>())(referent) })
        }
        if !self.is_traversable() {
            return self.array_base().is_none_or(visit);
        }
        let mut visit: Visit =
            &mut |referent| self.pause.step() && self.part(referent).is_none_or(&mut visit);
        // SAFETY: this is what the collector does, under the same conditions.
        unsafe {
            let slot = c::PyType_GetSlot(self.class().address, c::SLOT_TRAVERSE);
            let traverse = std::mem::transmute::<usize, Option<c::Traverse>>(slot);
            traverse.is_none_or(|traverse| traverse(self.address, step, (&raw mut visit).cast()) == 0)
        }
    }
}
