//! What the library logs on this thread.

use std::io;
use std::sync::{Arc, Mutex};

use tracing::Dispatch;
use tracing::subscriber::{DefaultGuard, NoSubscriber};

/// For a test on a single-threaded runtime.
pub(crate) struct Log {
    text: Text,
    _guard: DefaultGuard,
    /// With only one subscriber alive, `tracing` lets another test's thread turn a call site off.
    _second: Dispatch,
}

#[derive(Clone, Default)]
struct Text(Arc<Mutex<String>>);

impl Log {
    pub(crate) fn capture() -> Self {
        let (text, _second) = (Text::default(), Dispatch::new(NoSubscriber::new()));
        let writer = text.clone();
        let subscriber = tracing_subscriber::fmt().with_writer(move || writer.clone()).finish();
        Self { text, _guard: tracing::subscriber::set_default(subscriber), _second }
    }

    pub(crate) fn text(&self) -> String {
        self.text.0.lock().unwrap().clone()
    }
}

impl io::Write for Text {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().push_str(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
