//! Runs tests against each NVIDIA driver that the NVML stand-in can be.

/// Makes a test for each driver out of each of these functions, which take the driver's number.
#[macro_export]
macro_rules! for_each_nvidia_driver {
    ($($test:ident),+ $(,)?) => {
        $crate::for_each_nvidia_driver!(@one driver_470 470: $($test)+);
        $crate::for_each_nvidia_driver!(@one driver_535 535: $($test)+);
        $crate::for_each_nvidia_driver!(@one driver_570 570: $($test)+);
        $crate::for_each_nvidia_driver!(@one driver_580 580: $($test)+);
    };
    (@one $module:ident $driver:literal: $($test:ident)+) => {
        mod $module {
            $(
                #[test]
                fn $test() {
                    super::$test($driver);
                }
            )+
        }
    };
}
