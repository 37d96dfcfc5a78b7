fn main() {
    // Once a test has loaded this library by its path, a search for the driver by name finds it.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
}
