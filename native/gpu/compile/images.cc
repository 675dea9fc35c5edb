#include "gpu/compile/images.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>

#include "gpu/compile/cache.h"

namespace jaxrnn::gpu {
namespace {

using Request = std::pair<std::string, std::string>;  // a source text and an architecture

// Its lock is held while compiling, which waits for no device, by threads that need this image.
struct Image {
  std::mutex mutex;
  std::string code;  // empty until it succeeds
};

struct Shared {
  std::mutex mutex;  // never held for long
  Toolchain toolchain;
  std::map<Request, Image> images;
  std::deque<Request> queue;
  unsigned workers = 0;
  std::condition_variable idle;
};
Shared& shared = *new Shared;  // XLA's threads may outlive the destructors

void work() {
  std::unique_lock lock(shared.mutex);
  while (!shared.queue.empty()) {
    const Request request = std::move(shared.queue.front());
    shared.queue.pop_front();
    lock.unlock();
    const std::string* image = nullptr;
    get_image(request.first, request.second, image);  // whoever needs it will meet any failure
    lock.lock();
  }
  --shared.workers;
  shared.idle.notify_all();
}

void warn_once(const std::string& folder, const std::string& reason) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  std::fprintf(
      stderr,
      "jaxrnn: warning: cannot write the kernel cache in %s (%s), so the next process will "
      "compile again. Set JAXRNN_CACHE_DIR to a folder that can be written.\n",
      folder.c_str(), reason.c_str());
}

}  // namespace

void use_toolchain(const Toolchain& toolchain) {
  const std::lock_guard lock(shared.mutex);
  shared.toolchain = toolchain;
}

Failure build_image(const Toolchain& toolchain, const std::string& source,
                    const std::string& architecture, const Headers& changed, Compiled& compiled,
                    bool& hit) {
  const Compiler* compiler = nullptr;
  if (Failure failure = Compiler::find(toolchain.libraries, toolchain.advice, compiler)) {
    return failure;
  }
  Headers headers = changed;
  headers.merge(embedded_headers());
  std::string digests;
  for (const auto& [name, text] : headers) digests += name + digest(text);
  const std::string key =
      compiler->identity + "\n" + architecture + "\n" + digest(digests) + "\n" + source;

  const std::string& folder = toolchain.cache;
  auto cached = folder.empty() ? std::nullopt : read_entry(folder, key);
  hit = cached.has_value();
  if (hit) {
    compiled.image = std::move(*cached);
    return {};
  }
  if (Failure failure = compiler->compile(source, architecture, headers, compiled)) return failure;
  if (folder.empty()) return {};
  if (Failure failure = write_entry(folder, key, compiled.image)) warn_once(folder, *failure);
  return {};
}

Failure get_image(const std::string& source, const std::string& architecture,
                  const std::string*& code) {
  std::unique_lock lock(shared.mutex);
  Image& image = shared.images[{source, architecture}];
  const Toolchain toolchain = shared.toolchain;
  lock.unlock();

  const std::lock_guard compiling(image.mutex);
  if (image.code.empty()) {
    Compiled compiled;
    bool hit = false;
    if (Failure failure = build_image(toolchain, source, architecture, {}, compiled, hit)) {
      return failure;
    }
    image.code = std::move(compiled.image);
  }
  code = &image.code;
  return {};
}

void prefetch_image(const std::string& source, const std::string& architecture) {
  const std::lock_guard lock(shared.mutex);
  if (!shared.images.try_emplace({source, architecture}).second) return;
  shared.queue.emplace_back(source, architecture);
  if (shared.workers >= std::max(1u, std::thread::hardware_concurrency())) return;
  try {
    std::thread(work).detach();
    ++shared.workers;
  } catch (const std::system_error&) {
    // No thread is to be had, so the one that needs the image compiles it.
  }
}

void finish_prefetching() {
  std::unique_lock lock(shared.mutex);
  shared.queue.clear();
  shared.idle.wait(lock, [] { return shared.workers == 0; });
}

}  // namespace jaxrnn::gpu
