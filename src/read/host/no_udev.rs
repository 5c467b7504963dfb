//! Stands in for libudev, which a static hwloc uses only to describe disks. hwloc goes without when `udev_new` fails.

macro_rules! fail {
    ($($name:ident),*) => {$(
        // SAFETY: libudev is not linked, so the names are free. C callers may pass arguments that a function ignores.
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> *const std::ffi::c_void {
            std::ptr::null()
        }
    )*};
}

fail!(
    udev_new,
    udev_unref,
    udev_device_new_from_subsystem_sysname,
    udev_device_get_property_value,
    udev_device_unref
);
