//! Decides which parameters share a gradient bucket, and has the ranks compare their parameters.

use std::collections::HashSet;

use super::invalid;
use crate::compose::{BufferInfo, refuse};
use crate::{AnyCommunicator, Communicator, DType, Device, Error, ErrorKind, Result};

/// What [`GradientBuckets`](super::GradientBuckets) needs to know of one parameter.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Parameter {
    pub(super) name: String,
    dtype: DType,
    bucket_dtype: DType,
    shape: Vec<usize>,
    device: Device,
    frozen: bool,
}

impl Parameter {
    /// A parameter whose gradient has this dtype and shape. Unless it is frozen, the dtype must be
    /// a float's.
    pub fn new(name: impl Into<String>, dtype: DType, shape: &[usize]) -> Self {
        Self {
            name: name.into(),
            dtype,
            bucket_dtype: dtype,
            shape: shape.to_vec(),
            device: Device::Cpu,
            frozen: false,
        }
    }

    /// Sets the dtype of the parameter's bucket, in which gradients are accumulated and averaged.
    /// The default is the parameter's own dtype. A `bf16` or `f16` parameter may use `F32` instead.
    /// Its gradient may then be given, and its average read, in either dtype.
    ///
    /// ```
    /// # use comm_api::{bf16, parallel::{GradientBuckets, Parameter}, prelude::*};
    /// # comm_api::launch(2, |comm| {
    /// let weight = Parameter::new("w", DType::BF16, &[]).average_in(DType::F32);
    /// let mut buckets = GradientBuckets::new(&comm, &[weight], 1024)?;
    /// buckets.accumulate("w", &bf16::from_f32(256.0))?;
    /// buckets.push("w", &bf16::ONE)?;
    /// buckets.finish()?;
    /// assert_eq!(buckets.average::<f32>("w")?, [257.0]); // which no bf16 can hold
    /// # comm_api::Result::Ok(()) }).unwrap();
    /// ```
    #[doc(alias("reduce_dtype", "grad_reduce_in_fp32"))]
    pub fn average_in(self, bucket_dtype: DType) -> Self {
        Self { bucket_dtype, ..self }
    }

    /// Sets the device of the parameter's bucket. The best choice is the device on which the
    /// gradient is computed. The default is the host.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// A frozen parameter has no gradient, and takes no room in a bucket.
    pub fn frozen(self, frozen: bool) -> Self {
        Self { frozen, ..self }
    }

    /// The dtype, shape and device of its gradient.
    pub(super) fn info(&self) -> Result<BufferInfo> {
        self.info_in(self.dtype)
    }

    /// As `info`, but with the bucket's dtype, which may be wider.
    pub(super) fn bucket_info(&self) -> Result<BufferInfo> {
        self.info_in(self.bucket_dtype)
    }

    /// Checks that the parameter has a gradient, which can be averaged in the bucket's dtype.
    fn check_dtypes(&self) -> Result<()> {
        let Self { name, dtype, bucket_dtype, .. } = self;
        if !dtype.is_float() {
            let cause = format!("{name:?} is {dtype}, which has no gradient: mark it as frozen");
            return Err(invalid(cause));
        }
        let widens = matches!((dtype, bucket_dtype), (DType::BF16 | DType::F16, DType::F32));
        if dtype != bucket_dtype && !widens {
            return Err(invalid(format!(
                "{name:?} is {dtype}, and cannot be averaged in {bucket_dtype}: only bf16 and f16 \
                 can have another dtype, which is f32"
            )));
        }
        Ok(())
    }

    fn info_in(&self, dtype: DType) -> Result<BufferInfo> {
        BufferInfo::new(dtype, &self.shape, self.device)
            .map_err(|error| error.with_note(format_args!("it is that of {:?}", self.name)))
    }
}

/// Groups the parameters that are not frozen, last first, into buckets of one dtype and device and
/// at most `bucket_bytes`. The buckets are in the order in which a backward pass would fill them.
pub(super) fn pack(parameters: &[Parameter], bucket_bytes: usize) -> Result<Vec<Vec<&Parameter>>> {
    let mut names = HashSet::new();
    if let Some(twin) = parameters.iter().find(|parameter| !names.insert(&parameter.name)) {
        return Err(invalid(format!("two parameters are called {:?}", twin.name)));
    }
    // A bucket moves to the end of this list whenever it gains a member. The buckets therefore end
    // up ordered by their last members, which is the order in which they become full.
    let mut buckets: Vec<PlannedBucket<'_>> = Vec::new();
    for parameter in parameters.iter().rev().filter(|parameter| !parameter.frozen) {
        parameter.check_dtypes()?;
        let Parameter { bucket_dtype, device, .. } = parameter;
        let bytes = parameter.bucket_info()?.count() * bucket_dtype.size();
        // Only the newest bucket of this dtype and device may take the parameter.
        let latest = buckets.iter().rposition(|bucket| bucket.is_for(*bucket_dtype, *device));
        let mut bucket = match latest {
            Some(index) if buckets[index].has_room(bytes, bucket_bytes) => buckets.remove(index),
            _ => PlannedBucket::default(),
        };
        bucket.members.push(parameter);
        bucket.bytes += bytes;
        buckets.push(bucket);
    }
    Ok(buckets.into_iter().map(|bucket| bucket.members).collect())
}

/// A bucket that [`pack`] is filling.
#[derive(Default)]
struct PlannedBucket<'a> {
    members: Vec<&'a Parameter>,
    bytes: usize,
}

impl PlannedBucket<'_> {
    fn is_for(&self, dtype: DType, device: Device) -> bool {
        let first = self.members[0];
        first.bucket_dtype == dtype && first.device == device
    }

    fn has_room(&self, more_bytes: usize, limit: usize) -> bool {
        self.bytes.checked_add(more_bytes).is_some_and(|sum| sum <= limit)
    }
}

/// Fails on every rank unless all ranks have the same buckets as rank 0. The all-reduces alone
/// would not notice that two parameters of the same size have changed places.
///
/// Each rank describes its parameters as text, one to a line, and compares that text with the text
/// that rank 0 broadcasts.
pub(super) fn compare(comm: &AnyCommunicator, buckets: &[Vec<&Parameter>]) -> Result<()> {
    let own_text = describe(buckets);
    let mut root_text = own_text.clone().into_bytes();
    comm.broadcast_vec(&mut root_text, 0)?;

    let mut pairs = own_text.lines().zip(root_text.split(|&byte| byte == b'\n'));
    let Some((own_line, root_line)) = pairs.find(|(own, root)| own.as_bytes() != *root) else {
        // This rank agrees with rank 0. If another rank does not, that rank reports its error in
        // place of this barrier, and so the barrier fails here too.
        return comm.barrier();
    };
    let root_line = String::from_utf8_lossy(root_line).replace(char::is_control, " ");
    let cause = format!("rank {} has {own_line}, where rank 0 has {root_line}", comm.rank());
    let error = Error::new(ErrorKind::Mismatch, cause).with_ranks([comm.rank()]);
    Err(refuse(comm, "GradientBuckets::new", error))
}

/// Lists the parameters of `buckets`, one to a line, with their dtypes, shapes and buckets.
fn describe(buckets: &[Vec<&Parameter>]) -> String {
    let mut text = String::new();
    for (index, members) in buckets.iter().enumerate() {
        for Parameter { name, dtype, bucket_dtype, shape, .. } in members {
            let wider =
                if dtype == bucket_dtype { String::new() } else { format!(" as {bucket_dtype}") };
            text += &format!("{name:?} ({dtype} {shape:?}){wider} in bucket {index}\n");
        }
    }
    // Without this last line, a list that merely ends early would compare as equal.
    text += "no more parameters";
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(parameters: &[Parameter], bucket_bytes: usize) -> Vec<String> {
        let buckets = pack(parameters, bucket_bytes).unwrap();
        buckets.iter().map(|members| members.iter().map(|p| p.name.as_str()).collect()).collect()
    }

    #[test]
    fn buckets_fill_in_reverse_up_to_their_size() {
        let parameters = [("a", 1), ("b", 9), ("c", 1), ("d", 2), ("e", 2)]
            .map(|(name, count)| Parameter::new(name, DType::F32, &[count]));
        assert_eq!(names(&parameters, 16), ["ed", "c", "b", "a"]);
        assert_eq!(names(&parameters, 0), ["e", "d", "c", "b", "a"]);
        assert_eq!(names(&parameters, usize::MAX), ["edcba"]);
    }

    #[test]
    fn dtypes_and_devices_are_kept_apart_in_the_order_that_they_fill() {
        let parameters = [
            Parameter::new("a", DType::F32, &[1]),
            Parameter::new("b", DType::BF16, &[1]),
            Parameter::new("c", DType::F32, &[1]).device(Device::Cuda(0)),
            Parameter::new("d", DType::I64, &[1]).frozen(true),
            Parameter::new("e", DType::BF16, &[1]),
            Parameter::new("f", DType::F32, &[1]),
        ];
        assert_eq!(names(&parameters, 64), ["c", "eb", "fa"]);
    }
}
