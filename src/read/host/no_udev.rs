//! Stands in for libudev, which a static hwloc uses only to describe disks.
//!
//! hwloc does without udev when `udev_new` returns null.

/// Defines C functions with these names, which all return null.
macro_rules! define_returning_null {
    ($($name:ident),*) => {$(
        // SAFETY: libudev is not linked, so nothing else has these names. The C calling convention
        // lets a function ignore the arguments that it is passed.
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> *const std::ffi::c_void {
            std::ptr::null()
        }
    )*};
}

define_returning_null!(
    udev_new,
    udev_unref,
    udev_device_new_from_subsystem_sysname,
    udev_device_get_property_value,
    udev_device_unref
);
