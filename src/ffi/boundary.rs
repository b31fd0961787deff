//! What crosses between C and Rust: pointers are checked on the way in, and errors and panics stop on the way out.

use anyhow::{Context, Result, anyhow, ensure};
use std::{
    cell::RefCell,
    ffi::{CStr, CString, c_char, c_int},
    panic::{AssertUnwindSafe, catch_unwind},
    slice,
};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs `work`. If it fails or panics, stores the message as this thread's last error and returns `None`.
pub fn guard<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    // A panic poisons its model's lock, so nothing half-changed is used again.
    let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(anyhow!("internal error: {}", message.unwrap_or("a panic")))
    });
    // While a thread exits, its storage is gone, and the message is lost.
    result.map_err(|error| LAST_ERROR.try_with(|last| last.replace(c_string(&format!("{error:#}"))))).ok()
}

/// As [`guard`], with 0 for success and -1 for failure.
pub fn status(work: impl FnOnce() -> Result<()>) -> c_int {
    guard(work).map_or(-1, |()| 0)
}

pub fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// # Safety
/// `pointer` is null, or a string that ends in a zero byte and lasts for `'a`.
pub unsafe fn optional_text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().with_context(|| format!("`{name}` is not UTF-8"))
}

/// # Safety
/// As for [`optional_text`].
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { optional_text(pointer, name) }?.with_context(|| format!("`{name}` is null"))
}

/// # Safety
/// If `count` is from 1 to `most`, then `pointer` is null or has that many items that last for `'a`.
pub unsafe fn items<'a, T>(pointer: *const T, count: usize, name: &str, most: usize, limit: &str) -> Result<&'a [T]> {
    ensure!((1..=most).contains(&count), "{limit} allows 1 to {most} {name}, not {count}");
    ensure!(!pointer.is_null(), "`{name}` is null");
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(pointer, count) })
}

#[cfg(test)]
#[test]
fn a_panic_becomes_the_last_error() {
    assert_eq!(status(|| panic!("lost {}", "a\0b".to_owned())), -1);
    LAST_ERROR.with_borrow(|last| assert_eq!(last.as_c_str(), c"internal error: lost a\\0b"));
}
