use std::hash::Hasher;

/// A short fingerprint that is the same in every build. It resists accidents, not attackers.
pub fn digest(bytes: &[u8]) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(bytes);
    hasher.finish()
}
