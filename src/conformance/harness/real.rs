//! f64 arithmetic that keeps track of how far an f32 kernel may stray from it.
//!
//! Each operation passes on its operands' errors and adds its own. Those of division and of the
//! functions are about what WGSL allows a GPU.

use std::ops::{Add, Div, Mul, Neg, Sub};

/// One unit in the last place, at most: twice what correct rounding loses.
const ULP: f64 = f32::EPSILON as f64;
/// Subnormal results may be flushed to zero.
const SMALLEST: f64 = f32::MIN_POSITIVE as f64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Real {
    pub value: f64,
    /// The largest distance from `value` that is accepted. It has no meaning unless that is finite.
    pub error: f64,
}

impl Real {
    pub const ZERO: Self = Self::exact(0.0);
    pub const ONE: Self = Self::exact(1.0);
    /// A result that the contract leaves open.
    pub const ANY: Self = Self { value: 0.0, error: f64::MAX };

    pub const fn exact(value: f64) -> Self {
        Self { value, error: 0.0 }
    }

    fn rounded(value: f64, inherited: f64, ulps: f64) -> Self {
        Self { value, error: inherited + ulps * ULP * value.abs() + SMALLEST }
    }

    /// The value of a function that is accurate to `ulps` units in the last place of 1.
    pub fn near(value: f64, ulps: f64) -> Self {
        Self { value, error: ulps * ULP }
    }

    pub fn indicator(condition: bool) -> Self {
        Self::exact(f64::from(condition))
    }

    /// A value that may have been rounded to the nearest bf16, which has 8 significant bits.
    pub fn maybe_bf16(self) -> Self {
        Self { error: self.error + (self.value.abs() + self.error) / 256.0, ..self }
    }

    pub fn sqrt(self) -> Self {
        let spread = (self.value + self.error).sqrt() - (self.value - self.error).max(0.0).sqrt();
        Self::rounded(self.value.sqrt(), spread, 3.0)
    }

    pub fn exp(self) -> Self {
        /// A probability this small changes no sum, so a kernel may drop it.
        const NEGLIGIBLE: f64 = 1e-26;
        if self.value == f64::NEG_INFINITY {
            return Self::ZERO;
        }
        let value = self.value.exp();
        Self::rounded(value, value * self.error + NEGLIGIBLE, 3.0 + 2.0 * self.value.abs())
    }

    pub fn ln(self) -> Self {
        Self::rounded(self.value.ln(), self.error / self.value + 4.0 * ULP, 3.0)
    }

    /// The power of an exact value, as accurate as `exp(power·ln|x|)`.
    pub fn pow(self, power: f64) -> Self {
        let value = self.value.powf(power);
        if power == 0.0 || self.value == 0.0 {
            return Self::exact(value);
        }
        Self { value, error: (Self::exact(self.value.abs()).ln() * power).exp().error }
    }

    pub fn tanh(self) -> Self {
        let value = self.value.tanh();
        // Far out it must be exactly ±1, or GELU's slope multiplies the gap by x³.
        let rounding = if self.value.abs() > 20.0 { 0.0 } else { 4.0 * ULP };
        Self { value, error: self.error * (1.0 - value * value) + rounding }
    }
}

/// A sum taken in any order.
pub(crate) fn sum(terms: impl IntoIterator<Item = Real>) -> Real {
    let (mut value, mut inherited, mut magnitude, mut count) = (0.0, 0.0, 0.0, 0.0f64);
    for term in terms {
        value += term.value;
        inherited += term.error;
        magnitude += term.value.abs();
        count += 1.0;
    }
    // Roundings of a running total add up as a random walk. The worst case, `count` of them in one
    // direction, would hide a term that was left out.
    Real { value, error: inherited + ULP * (2.0 * magnitude + count.sqrt() * value.abs()) }
}

pub(crate) fn dot(a: &[Real], b: &[Real]) -> Real {
    sum(a.iter().zip(b).map(|(&a, &b)| a * b))
}

/// The largest value that is not NaN, as the exact shift of a softmax.
pub(crate) fn largest(values: &[Real]) -> Real {
    Real::exact(values.iter().fold(f64::NEG_INFINITY, |largest, x| largest.max(x.value)))
}

impl From<f32> for Real {
    fn from(value: f32) -> Self {
        Self::exact(value.into())
    }
}

impl From<f64> for Real {
    fn from(value: f64) -> Self {
        Self::exact(value)
    }
}

impl Neg for Real {
    type Output = Self;
    fn neg(self) -> Self {
        Self { value: -self.value, ..self }
    }
}

impl<T: Into<Self>> Add<T> for Real {
    type Output = Self;
    fn add(self, other: T) -> Self {
        let other = other.into();
        Self::rounded(self.value + other.value, self.error + other.error, 1.0)
    }
}

impl<T: Into<Self>> Sub<T> for Real {
    type Output = Self;
    fn sub(self, other: T) -> Self {
        self.add(other.into().neg())
    }
}

impl<T: Into<Self>> Mul<T> for Real {
    type Output = Self;
    fn mul(self, other: T) -> Self {
        let other = other.into();
        let inherited =
            self.error * other.value.abs() + other.error * (self.value.abs() + self.error);
        Self::rounded(self.value * other.value, inherited, 1.0)
    }
}

impl<T: Into<Self>> Div<T> for Real {
    type Output = Self;
    fn div(self, other: T) -> Self {
        let other = other.into();
        let value = self.value / other.value;
        Self::rounded(value, (self.error + value.abs() * other.error) / other.value.abs(), 3.0)
    }
}
