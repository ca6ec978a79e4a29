// Turns a kernel's bad access into an error of its context, as a GPU does.
#pragma once

namespace standin {

void install_traps();

}  // namespace standin
