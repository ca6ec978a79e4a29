//! A model of the rules on barriers of FXC, DX12's fallback compiler. naga checks none of them.
//!
//! FXC refuses a barrier under a condition that it takes to vary between a workgroup's threads.
//! Besides those that do, it takes these to:
//! - the result of a function that has a `return` under a condition that is not constant;
//! - every condition that is not constant, after a loop whose rounds differ between threads.

use std::collections::BTreeMap;

use naga::valid::{FunctionInfo, ModuleInfo};
use naga::{
    AddressSpace, Binding, Block, BuiltIn, Expression, Function, Handle, LocalVariable, Module,
    Statement, StorageAccess, TypeInner,
};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    /// It includes the counter of a loop with constant bounds, which FXC unrolls.
    #[default]
    Constant,
    Uniform,
    Varying,
}
use Level::{Constant, Uniform, Varying};

/// A level for each member of a struct. Any other value has its level in every place.
type Value = [Level; 32];

fn whole(level: Level) -> Value {
    [level; _]
}

fn by_member(mut members: impl Iterator<Item = Level>) -> Value {
    std::array::from_fn(|_| members.next().unwrap_or_default())
}

fn highest(levels: impl IntoIterator<Item = Level>) -> Level {
    levels.into_iter().max().unwrap_or_default()
}

fn raise(value: &mut Value, to: Value) {
    value.iter_mut().zip(to).for_each(|(level, to)| *level = to.max(*level));
}

/// The name of a function with a barrier that FXC would refuse.
pub fn misplaced_barrier(module: &Module, info: &ModuleInfo) -> Option<String> {
    let function = &module.entry_points[0].function;
    let level = |binding: &Option<Binding>| match binding {
        Some(Binding::BuiltIn(BuiltIn::WorkGroupId)) => Uniform,
        _ => Varying,
    };
    let arguments =
        function.arguments.iter().map(|argument| match &module.types[argument.ty].inner {
            TypeInner::Struct { members, .. } => {
                by_member(members.iter().map(|member| level(&member.binding)))
            }
            _ => whole(level(&argument.binding)),
        });
    let (function_info, arguments, known) =
        (info.get_entry_point(0), arguments.collect(), Known::default());
    Call { module, info, function, function_info, arguments, known }
        .walk(&function.body, Constant)
        .err()
}

/// What is learnt as a function is walked.
#[derive(Clone, Default, PartialEq)]
struct Known {
    variables: BTreeMap<Handle<LocalVariable>, Value>,
    results: BTreeMap<Handle<Expression>, Value>,
    returned: Value,
    /// Whether some threads have returned, or never made the call.
    some_absent: bool,
    /// Whether some have left the innermost loop, or its round.
    some_left: bool,
    after_uneven_loop: bool,
}

/// One call of a function. FXC inlines them all.
struct Call<'a> {
    module: &'a Module,
    info: &'a ModuleInfo,
    function: &'a Function,
    function_info: &'a FunctionInfo,
    arguments: Vec<Value>,
    known: Known,
}

impl Call<'_> {
    /// `branch` is the level of the function's conditions around `block`.
    fn walk(&mut self, block: &Block, branch: Level) -> Result<(), String> {
        for statement in block {
            let apart = branch == Varying || self.known.some_absent || self.known.some_left;
            let flow = whole(if apart { Varying } else { Constant });
            match *statement {
                Statement::ControlBarrier(_) | Statement::WorkGroupUniformLoad { .. } if apart => {
                    return Err(self.function.name.clone().unwrap_or_default());
                }
                Statement::Block(ref inner) => self.walk(inner, branch)?,
                Statement::If { condition, ref accept, ref reject } => {
                    let branch = branch.max(self.condition(condition));
                    self.walk(accept, branch)?;
                    self.walk(reject, branch)?;
                }
                Statement::Switch { selector, ref cases } => {
                    let branch = branch.max(self.condition(selector));
                    cases.iter().try_for_each(|case| self.walk(&case.body, branch))?;
                }
                Statement::Loop { ref body, ref continuing, break_if } => {
                    let (outer, mut before) = (self.known.some_left, None);
                    while before.replace(self.known.clone()).as_ref() != Some(&self.known) {
                        self.walk(body, branch)?;
                        self.walk(continuing, branch)?;
                        self.known.some_left |=
                            break_if.is_some_and(|condition| self.condition(condition) == Varying);
                    }
                    self.known.after_uneven_loop |= self.known.some_left;
                    self.known.some_left = outer;
                }
                Statement::Break | Statement::Continue => self.known.some_left |= apart,
                Statement::Return { value } => {
                    let value = value.filter(|_| branch == Constant && !apart);
                    let value = value.map_or(whole(Varying), |returned| self.value(returned));
                    raise(&mut self.known.returned, value);
                    self.known.some_absent |= apart;
                }
                Statement::Store { pointer, value } => {
                    self.store(pointer, self.value(value));
                    self.store(pointer, flow);
                }
                Statement::Call { function: callee, ref arguments, result } => {
                    let (function, function_info) =
                        (&self.module.functions[callee], &self.info[callee]);
                    let arguments =
                        arguments.iter().map(|&argument| self.value(argument)).collect();
                    let after_uneven_loop = self.known.after_uneven_loop;
                    let known = Known { some_absent: apart, after_uneven_loop, ..Known::default() };
                    let mut call = Self { function, function_info, arguments, known, ..*self };
                    call.walk(&function.body, Constant)?;
                    self.known.after_uneven_loop = call.known.after_uneven_loop;
                    self.known.results.extend(result.map(|handle| (handle, call.known.returned)));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn condition(&self, expression: Handle<Expression>) -> Level {
        match self.level(expression) {
            Uniform if self.known.after_uneven_loop => Varying,
            level => level,
        }
    }

    fn store(&mut self, pointer: Handle<Expression>, value: Value) {
        match self.function.expressions[pointer] {
            Expression::LocalVariable(variable) => {
                raise(self.known.variables.entry(variable).or_default(), value);
            }
            Expression::AccessIndex { base, index } if self.is_struct(base) => {
                let mut members = Value::default();
                members[index as usize] = highest(value);
                self.store(base, members);
            }
            Expression::AccessIndex { base, .. } => self.store(base, whole(highest(value))),
            Expression::Access { base, index } => {
                self.store(base, whole(highest(value).max(self.level(index))));
            }
            _ => {}
        }
    }

    /// Or a pointer to one.
    fn is_struct(&self, expression: Handle<Expression>) -> bool {
        let inner = match *self.function_info[expression].ty.inner_with(&self.module.types) {
            TypeInner::Pointer { base, .. } => &self.module.types[base].inner,
            ref other => other,
        };
        matches!(inner, TypeInner::Struct { .. })
    }

    fn level(&self, expression: Handle<Expression>) -> Level {
        highest(self.value(expression))
    }

    /// Of a pointer, it is what that points to.
    fn value(&self, expression: Handle<Expression>) -> Value {
        use Expression as E;
        let of = |parts: &[_]| whole(highest(parts.iter().map(|&part| self.level(part))));
        match self.function.expressions[expression] {
            E::Literal(_) | E::Constant(_) | E::ZeroValue(_) => whole(Constant),
            E::FunctionArgument(index) => self.arguments[index as usize],
            E::LocalVariable(variable) => {
                self.known.variables.get(&variable).copied().unwrap_or_default()
            }
            E::GlobalVariable(variable) => {
                whole(match self.module.global_variables[variable].space {
                    AddressSpace::Uniform | AddressSpace::Immediate => Uniform,
                    AddressSpace::Storage { access: StorageAccess::LOAD } => Uniform,
                    _ => Varying,
                })
            }
            E::CallResult(_) => self.known.results[&expression],
            E::Load { pointer } => self.value(pointer),
            E::Compose { ref components, .. } if self.is_struct(expression) => {
                by_member(components.iter().map(|&component| self.level(component)))
            }
            E::Compose { ref components, .. } => of(components),
            E::AccessIndex { base, index } if self.is_struct(base) => {
                whole(self.value(base)[index as usize])
            }
            E::AccessIndex { base: operand, .. }
            | E::Splat { value: operand, .. }
            | E::Swizzle { vector: operand, .. }
            | E::Relational { argument: operand, .. }
            | E::Unary { expr: operand, .. }
            | E::As { expr: operand, .. }
            | E::Bitcast { expr: operand, .. } => of(&[operand]),
            E::Access { base: left, index: right } | E::Binary { left, right, .. } => {
                of(&[left, right])
            }
            E::Select { condition, accept, reject } => of(&[condition, accept, reject]),
            E::Math { arg, arg1, arg2, arg3, .. } => {
                of(&Vec::from_iter([Some(arg), arg1, arg2, arg3].into_iter().flatten()))
            }
            _ => whole(Varying),
        }
    }
}
