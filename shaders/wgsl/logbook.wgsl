// Ends every compute pass. It is a whole module, to which the host adds nothing.

struct Logbook {
    mark: u32,
    // The ticket, which the copies before the pass bring.
    expected: u32,
    next: u32,
}

@group(0) @binding(0) var<storage, read_write> logbook: Logbook;

@compute @workgroup_size(1)
fn main() {
    if logbook.mark == logbook.expected {
        logbook.mark = logbook.next;
    }
}
