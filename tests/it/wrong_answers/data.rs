//! Keys, values and URLs that could be misread.
