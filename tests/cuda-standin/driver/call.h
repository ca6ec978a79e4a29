// The boundary of every driver function.
#pragma once
#include "core/context.h"

namespace standin {

template <class Body>
int driver_call(const char* name, Body body) {
    Locked locked;
    try {
        body();
        return Success;
    } catch (const Failure& failure) {
        report(name, failure.misuse);
        return failure.code;
    }
}

// For a function that needs a current context, and returns that context's sticky error.
template <class Body>
int context_call(const char* name, Body body) {
    return driver_call(name, [&] {
        Context& context = current_context();
        context.check();
        body(context);
    });
}

template <class T>
T& output(T* pointer) {
    REQUIRE(pointer, InvalidValue, "the place for the result is null");
    return *pointer;
}

}  // namespace standin
