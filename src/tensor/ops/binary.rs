//! Arithmetic on two tensors, which broadcast against each other as in NumPy.

use super::{check_devices, check_floats};
use crate::accel::{Binary, DType};
use crate::tensor::layout::broadcast_shapes;
use crate::tensor::{Dims, Tensor};
use crate::{Error, Result};

/// The shape that all of `operands` broadcast to.
fn common_shape(name: &'static str, operands: &[&Tensor]) -> Result<Dims> {
    let shape =
        operands.iter().try_fold(Dims::new(), |shape, x| broadcast_shapes(&shape, x.shape()));
    shape.ok_or_else(|| Error::invalid(name, format!("{operands:?} do not broadcast to one shape")))
}

impl Tensor {
    /// `op` with no gradient. Operands of different dtypes give f32, but a mask's does not count.
    pub(super) fn combined(&self, name: &'static str, op: Binary, other: &Self) -> Result<Self> {
        check_devices(name, &[self, other])?;
        let shape = common_shape(name, &[self, other])?;
        let (a, b) = (self.detach().broadcast_to(&shape)?, other.detach().broadcast_to(&shape)?);
        let keeps_dtype = a.dtype.is_float() && (a.dtype == b.dtype || op == Binary::Mask);
        let dtype = if keeps_dtype { a.dtype } else { DType::F32 };
        let out = Self::uninitialized(&self.device, dtype, &shape)?;
        self.kernels().binary(op, a.view(), b.view(), out.view())?;
        Ok(out.cut_like(self).cut_like(other))
    }

    /// `op`, where `gradient(dy, index)` is operand `index`'s before it is summed to its shape.
    fn binary(
        &self,
        name: &'static str,
        op: Binary,
        other: &Self,
        gradient: impl Fn(&Self, usize) -> Result<Self> + 'static,
    ) -> Result<Self> {
        check_floats(name, &[self, other])?;
        let shapes = [self, other].map(|operand| Dims::from(operand.shape()));
        Ok(self.combined(name, op, other)?.with_gradient(
            name,
            &[self, other],
            move |dy, inputs| {
                inputs.add(0, || gradient(&dy, 0)?.sum_to(&shapes[0]))?;
                inputs.add(1, || gradient(&dy, 1)?.sum_to(&shapes[1]))
            },
        ))
    }

    /// `self + other`.
    pub fn add(&self, other: &Self) -> Result<Self> {
        self.binary("add", Binary::Add, other, |dy, _| Ok(dy.clone()))
    }

    /// `self − other`.
    pub fn sub(&self, other: &Self) -> Result<Self> {
        self.binary("sub", Binary::Sub, other, |dy, index| match index {
            0 => Ok(dy.clone()),
            _ => dy.neg(),
        })
    }

    /// `self·other`, element by element.
    pub fn mul(&self, other: &Self) -> Result<Self> {
        let saved = [self.save(), other.save()];
        self.binary("mul", Binary::Mul, other, move |dy, index| dy.mul(&saved[1 - index].get()?))
    }

    /// `self / other`.
    pub fn div(&self, other: &Self) -> Result<Self> {
        let (a, b) = (self.save(), other.save());
        self.binary("div", Binary::Div, other, move |dy, index| {
            let b = b.get()?;
            if index == 0 { dy.div(&b) } else { dy.mul(&a.get()?.div(&b)?.div(&b)?)?.neg() }
        })
    }

    /// The larger of each pair. Equal elements share the gradient.
    pub fn maximum(&self, other: &Self) -> Result<Self> {
        self.extreme("maximum", Binary::Max, other)
    }

    /// The smaller of each pair. Equal elements share the gradient.
    pub fn minimum(&self, other: &Self) -> Result<Self> {
        self.extreme("minimum", Binary::Min, other)
    }

    fn extreme(&self, name: &'static str, op: Binary, other: &Self) -> Result<Self> {
        let saved = [self.save(), other.save()];
        self.binary(name, op, other, move |dy, index| {
            let (operand, rival) = (saved[index].get()?, saved[1 - index].get()?);
            let wins =
                if op == Binary::Max { rival.less(&operand)? } else { operand.less(&rival)? };
            let share = wins.add(&operand.equal(&rival)?.scale(0.5)?)?;
            // The loser's gradient is 0 even where `dy` is infinite.
            dy.mul(&share)?.combined(name, Binary::Mask, &share)
        })
    }

    /// 1 where the elements are equal, else 0. It has no gradient.
    pub fn equal(&self, other: &Self) -> Result<Self> {
        self.combined("equal", Binary::Equal, other)
    }

    /// 1 where `self < other`, else 0. It has no gradient.
    pub fn less(&self, other: &Self) -> Result<Self> {
        self.combined("less", Binary::Less, other)
    }

    /// Each element from `self` where `condition` is not zero, and from `otherwise` where it is.
    /// The element that is not chosen may be infinite or NaN.
    pub fn select(&self, condition: &Self, otherwise: &Self) -> Result<Self> {
        check_floats("select", &[self, otherwise])?;
        check_devices("select", &[self, condition])?;
        common_shape("select", &[self, condition, otherwise])?;
        let unmet = condition.equal(&Self::zeros(&self.device, &[])?)?;
        self.masked(condition.detach())?.add(&otherwise.masked(unmet)?)
    }

    fn masked(&self, mask: Self) -> Result<Self> {
        let (shape, saved) = (Dims::from(self.shape()), mask.save());
        let out = self.combined("select", Binary::Mask, &mask)?;
        Ok(out.with_gradient("select", &[self], move |dy, inputs| {
            inputs.add(0, || dy.masked(saved.get()?)?.sum_to(&shape))
        }))
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident |$x:ident, $number:ident| $with_number:expr;)+) => {$(
        impl std::ops::$trait for &Tensor {
            type Output = Result<Tensor>;
            fn $method(self, other: Self) -> Result<Tensor> {
                Tensor::$method(self, other)
            }
        }

        impl std::ops::$trait<f32> for &Tensor {
            type Output = Result<Tensor>;
            fn $method(self, $number: f32) -> Result<Tensor> {
                let $x = self;
                $with_number
            }
        }
    )+};
}

operators! {
    Add add |x, number| x.scaled("add", 1.0, number);
    Sub sub |x, number| x.scaled("sub", 1.0, -number);
    Mul mul |x, number| x.scaled("mul", number, 0.0);
    Div div |x, number| x.scaled("div", number.recip(), 0.0);
}
