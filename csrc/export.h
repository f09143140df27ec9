// Marks a shared library's entry points. A Windows DLL exports nothing else.
#pragma once

#ifdef _WIN32
#define THYME_EXPORT extern "C" __declspec(dllexport)
#else
#define THYME_EXPORT extern "C" __attribute__((visibility("default")))
#endif
