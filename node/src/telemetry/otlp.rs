//! Offers the node's metrics to OpenTelemetry, under the names that Prometheus sees.

use std::sync::Arc;

use opentelemetry::{
    KeyValue,
    metrics::{AsyncInstrument, Meter},
};

use super::{Telemetry, family::Kind};

/// OpenTelemetry cannot observe a histogram that is kept elsewhere, so each of its series goes as a counter.
pub fn register(telemetry: &Arc<Telemetry>, meter: &Meter) {
    for (place, family) in telemetry.read().iter().flat_map(|reading| reading.families.iter().enumerate()) {
        for &suffix in family.kind.suffixes() {
            let telemetry = telemetry.clone();
            let observe = move |instrument: &dyn AsyncInstrument<f64>| {
                let Some(reading) = telemetry.read() else { return };
                for sample in reading.families[place].samples.iter().filter(|sample| sample.suffix == suffix) {
                    let labels = sample.labels.iter().map(|(label, value)| KeyValue::new(*label, value.clone()));
                    instrument.observe(sample.value, &labels.collect::<Vec<_>>());
                }
            };
            let name = format!("{}{suffix}", family.name);
            if family.kind == Kind::Gauge {
                meter.f64_observable_gauge(name).with_description(family.help).with_callback(observe).build();
            } else {
                meter.f64_observable_counter(name).with_description(family.help).with_callback(observe).build();
            }
        }
    }
}
