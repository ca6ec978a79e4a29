//! Every differentiable operation, with inputs. `tests/reference/operations.py` has the same list.

use gradmesh::nn::{Convolution, Pooling};
use gradmesh::{Device, IGNORED_TARGET, Result, Tensor};

type Operation = fn(&[Tensor]) -> Result<Tensor>;

pub struct Case {
    pub name: &'static str,
    pub shapes: Vec<Vec<usize>>,
    pub run: Operation,
}

impl Case {
    pub fn inputs(&self, device: &Device) -> Result<Vec<Tensor>> {
        self.shapes.iter().zip(0..).map(|(shape, salt)| values(device, shape, salt)).collect()
    }
}

/// Multiples of 1/128 within ±1.6, which bf16 holds exactly. Those of salts 0 and 1 are never 0 or
/// equal to each other, so a small step crosses no kink.
pub fn values(device: &Device, shape: &[usize], salt: usize) -> Result<Tensor> {
    let value = |i| (((i * 37 + salt * 17) % 101) as f32 - 50.5) / 32.0 + salt as f32 / 128.0;
    Tensor::from_slice(device, &(0..shape.iter().product()).map(value).collect::<Vec<_>>(), shape)
}

/// Ids below `count` for the rows of `x`. Those from `classes` on become ignored targets.
fn ids(x: &Tensor, count: u32, classes: u32) -> Result<Tensor> {
    let shape = &x.shape()[..x.ndim() - 1];
    let drawn = (0..shape.iter().product::<usize>() as u32).map(|i| (i * 3 + 1) % count);
    let ids: Vec<u32> = drawn.map(|id| if id < classes { id } else { IGNORED_TARGET }).collect();
    Tensor::from_ids(x.device(), &ids, shape)
}

fn rotary(x: &Tensor) -> Result<Tensor> {
    let angles = values(x.device(), &[x.shape()[1], x.shape()[3] / 2], 1)?;
    x.rotary(&Tensor::stack(&[angles.cos()?, angles.sin()?], 1)?)
}

fn positive(x: &Tensor) -> Result<Tensor> {
    x + 2.5
}

fn reversed(mut pieces: Vec<Tensor>, dim: isize) -> Result<Tensor> {
    pieces.reverse();
    Tensor::cat(&pieces, dim)
}

macro_rules! table {
    ($($name:ident($($input:ident: $shape:expr),+) => $body:expr;)+) => {
        vec![$(Case {
            name: stringify!($name),
            shapes: vec![$($shape.to_vec()),+],
            run: |inputs| {
                let [$($input),+] = inputs else { unreachable!() };
                $body
            },
        }),+]
    };
}

/// `n` is the count of rows, or whichever size a rank with no data would have as 0.
pub fn cases(n: usize) -> Vec<Case> {
    let (flat, cube, left, right) = ([n, 4], [n, 3, 4], [n, 1, 3], [2, 1]);
    let (heads, scalar) = ([n, 3, 2, 2], [0usize; 0]);
    let (images, filters, planes) = ([n, 2, 5, 4], [3, 2, 3, 2], [n, 2, 5, 5]);
    table! {
        affine(x: flat) => x.affine(1.5, -0.25);
        scale(x: flat) => x.scale(-0.75);
        neg(x: flat) => x.neg();
        powf(x: flat) => positive(x)?.powf(-1.5);
        powf_cube(x: flat) => x.powf(3.0);
        clamp(x: flat) => x.clamp(-0.5, 0.75);
        abs(x: flat) => x.abs();
        square(x: flat) => x.square();
        sqrt(x: flat) => positive(x)?.sqrt();
        recip(x: flat) => positive(x)?.recip();
        exp(x: flat) => x.exp();
        log(x: flat) => positive(x)?.log();
        sin(x: flat) => x.sin();
        cos(x: flat) => x.cos();
        relu(x: flat) => x.relu();
        sigmoid(x: flat) => x.sigmoid();
        tanh(x: flat) => x.tanh();
        silu(x: flat) => x.silu();
        gelu(x: flat) => x.gelu();
        gelu_tanh(x: flat) => x.gelu_tanh();
        number_operators(x: flat) => &(&(&(x + 1.0)? * 3.0)? - 0.5)? / 4.0;

        add(a: left, b: right) => a + b;
        sub(a: left, b: right) => a - b;
        mul(a: left, b: right) => a * b;
        mul_scalar(a: scalar, b: [n, 3]) => a * b;
        mul_itself(x: flat) => x * x;
        div(a: left, b: right) => a / &positive(b)?;
        maximum(a: left, b: right) => a.maximum(b);
        minimum(a: left, b: right) => a.minimum(b);
        select(a: left, b: right) => a.square()?.select(&a.less(b)?, b);

        sum(x: cube) => x.sum();
        mean(x: cube) => x.mean();
        sum_dim(x: cube) => x.sum_dim(0);
        mean_dim(x: cube) => x.mean_dim(1);
        max_dim(x: cube) => x.max_dim(-1);
        min_dim(x: cube) => x.min_dim(1);
        softmax(x: cube) => x.softmax(-1);
        softmax_first(x: cube) => x.softmax(0);
        log_softmax(x: cube) => x.log_softmax(1);

        reshape(x: cube) => x.reshape(&[4, x.numel() / 4]);
        flatten(x: cube) => x.flatten(1);
        unsqueeze(x: cube) => x.unsqueeze(-2);
        squeeze(x: left) => x.squeeze(1);
        permute(x: cube) => x.permute(&[2, 0, 1]);
        transpose(x: cube) => x.transpose(0, -1);
        broadcast_to(x: [n, 1]) => x.broadcast_to(&[2, x.shape()[0], 3]);
        narrow(x: cube) => x.narrow(-1, 1, 2);
        split(x: cube) => reversed(x.split(&[1, 0, 3], 2)?, 2);
        chunk(x: cube) => reversed(x.chunk(2, 1)?, 1);
        cat(a: [n, 1], b: [n, 3]) => Tensor::cat(&[a.clone(), b.clone()], -1);
        cat_itself(x: flat) => Tensor::cat(&[x.clone(), x.clone()], 0);
        stack(a: [n, 3], b: [n, 3]) => Tensor::stack(&[a.clone(), b.clone()], 1);
        contiguous(x: cube) => x.contiguous();

        matmul(a: [n, 3], b: [3, 4]) => a.matmul(b);
        matmul_depth(a: [3, n], b: [n, 4]) => a.matmul(b);
        matmul_vectors(a: [n], b: [n]) => a.matmul(b);
        matmul_row(a: [3], b: [n, 3, 2]) => a.matmul(b);
        matmul_column(a: [n, 2, 3], b: [3]) => a.matmul(b);
        matmul_batched(a: [2, n, 3], b: [2, 3, 2]) => a.matmul(b);
        matmul_broadcast(a: [n, 1, 2, 3], b: [2, 3, 2]) => a.matmul(b);
        matmul_shared_left(a: [2, 3], b: [n, 3, 2]) => a.matmul(b);
        matmul_itself(x: [n, 3, 3]) => x.matmul(x);
        linear(x: [n, 2, 3], weight: [4, 3], bias: [4]) => x.linear(weight, Some(bias));
        linear_no_bias(x: [n, 3], weight: [4, 3]) => x.linear(weight, None);
        linear_itself(x: [n, 3]) => x.linear(x, None);

        swiglu(gate: flat, up: flat) => gate.swiglu(up);
        swiglu_itself(x: flat) => x.swiglu(x);
        rms_norm(x: [n, 2, 4], weight: [4]) => x.rms_norm(weight, 0.01);
        layer_norm(x: [n, 2, 4], weight: [4], bias: [4]) => x.layer_norm(weight, Some(bias), 0.01);
        layer_norm_no_bias(x: flat, weight: [4]) => x.layer_norm(weight, None, 0.01);
        rotary(x: [n, 3, 2, 4]) => rotary(x);
        attention(q: heads, k: heads, v: heads) => q.attention(k, v, false);
        attention_causal(q: heads, k: heads, v: heads) => q.attention(k, v, true);
        attention_grouped(q: [2, n, 4, 2], k: [2, n, 2, 2], v: [2, n, 2, 2]) =>
            q.attention(k, v, true);
        attention_more_keys(q: [1, n, 2, 3], k: [1, 4, 1, 3], v: [1, 4, 1, 3]) =>
            q.attention(k, v, true);
        attention_fewer_keys(q: [n, 3, 1, 3], k: [n, 2, 1, 3], v: [n, 2, 1, 3]) =>
            q.attention(k, v, false);
        attention_itself(x: [n, 3, 1, 2]) => x.attention(x, x, true);
        embed(table: [5, 2], x: [n, 3, 1]) => table.embed(&ids(x, 5, 5)?)?.mul(x);

        conv2d(x: images, w: filters, b: [3]) => x.conv2d(w, Some(b), Convolution::new());
        conv2d_stride(x: images, w: filters) => x.conv2d(w, None, Convolution::new().stride([1, 2]));
        conv2d_padding(x: images, w: filters) =>
            x.conv2d(w, None, Convolution::new().padding([1, 2]));
        conv2d_dilation(x: images, w: filters) =>
            x.conv2d(w, None, Convolution::new().dilation([2, 1]));
        conv2d_groups(x: [n, 4, 3, 3], w: [6, 2, 2, 2], b: [6]) =>
            x.conv2d(w, Some(b), Convolution::new().groups(2));
        conv2d_depthwise(x: images, w: [4, 1, 3, 3]) =>
            x.conv2d(w, None, Convolution::new().stride(2).padding(1).groups(2));
        conv2d_pointwise(x: images, w: [3, 2, 1, 1]) =>
            x.conv2d(w, None, Convolution::new().stride(2));
        conv2d_everything(x: [n, 4, 5, 6], w: [2, 2, 2, 3], b: [2]) => {
            let options = Convolution::new().stride([3, 2]).padding([2, 1]).dilation([3, 2]);
            x.conv2d(w, Some(b), options.groups(2))
        };
        conv2d_unbatched(x: [2, 3, 4], w: [n, 2, 2, 2]) => x.conv2d(w, None, Convolution::new());
        conv2d_itself(x: [n, 2, 2, 2]) => x.conv2d(x, None, Convolution::new().padding(1));
        max_pool2d(x: planes) => x.max_pool2d(2);
        max_pool2d_stride(x: planes) => x.max_pool2d(Pooling::new([3, 2]).stride([1, 2]));
        max_pool2d_padding(x: planes) => x.max_pool2d(Pooling::new(3).stride(2).padding([1, 0]));
        max_pool2d_unbatched(x: [n, 4, 3]) => x.max_pool2d([2, 3]);
        avg_pool2d(x: planes) => x.avg_pool2d(2);
        avg_pool2d_stride(x: planes) => x.avg_pool2d(Pooling::new([3, 2]).stride([1, 2]));
        avg_pool2d_padding(x: planes) => x.avg_pool2d(Pooling::new(3).stride(2).padding([1, 0]));
        avg_pool2d_unbatched(x: [n, 4, 3]) => x.avg_pool2d([2, 3]);

        cross_entropy(x: cube) => x.cross_entropy(&ids(x, 5, 4)?);
        cross_entropy_each(x: cube) => x.cross_entropy_each(&ids(x, 5, 4)?);
        linear_cross_entropy_sum(x: [n, 3, 2], weight: [4, 2]) =>
            x.linear_cross_entropy_sum(weight, &ids(x, 5, 4)?);
        mean_squared_error(a: [n, 3], b: [n, 3]) => a.mean_squared_error(b);
    }
}
