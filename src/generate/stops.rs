//! Ends a stream of text just before the first stop string, however the pieces cut it.

pub struct StopStrings {
    stops: Vec<String>,
    /// The end of the text so far, while it could still be the start of a stop.
    held: String,
}

impl StopStrings {
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new() }
    }

    /// Takes the next piece and leaves in its place the text that is safe to show. Returns true at a stop.
    /// Nothing is held back from the `last` piece.
    pub fn filter(&mut self, piece: &mut String, last: bool) -> bool {
        self.held.push_str(piece);
        let stop = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        let could_start = |&at: &usize| !last && self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = stop.or_else(|| self.held.char_indices().map(|(at, _)| at).find(could_start)).unwrap_or(self.held.len());
        piece.clear();
        piece.extend(self.held.drain(..safe));
        stop.is_some()
    }

    /// The stop that the text has ended at.
    pub fn found(&self) -> Option<&String> {
        self.stops.iter().find(|stop| self.held.starts_with(*stop))
    }
}
