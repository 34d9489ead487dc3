//! An HTTP receiver that fails on demand, and shows the oracle what it takes.

use std::sync::Arc;

use parking_lot::Mutex;

use super::oracle::Oracle;
use crate::support::{Gate, Receiver};

pub struct Sink {
    pub gate: Gate,
    receiver: Receiver,
    number: usize,
    oracle: Arc<Mutex<Oracle>>,
}

impl Sink {
    pub fn start(number: usize, oracle: Arc<Mutex<Oracle>>) -> Self {
        let receiver = Receiver::unrecorded();
        let sink = Self { gate: Gate::to(receiver.port), receiver, number, oracle };
        sink.heal();
        sink
    }

    pub fn heal(&self) {
        self.take_and_answer("200");
        self.gate.come_up();
    }

    pub fn take_and_answer(&self, status: &'static str) {
        let (oracle, number) = (self.oracle.clone(), self.number);
        self.receiver.answer(move |request| {
            oracle.lock().receive(number, &request.body);
            status
        });
    }

    pub fn refuse(&self) {
        self.receiver.answer(|_| "503");
    }
}
