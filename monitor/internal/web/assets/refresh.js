// Polls the page's URL, and patches the DOM where the response differs from it.
// The children of a data-list element are keyed by ID. While isUserActive() is
// true, existing rows keep their order, and reorderButton applies the new order.
// Content is always updated, and new children are always inserted.
"use strict";

const refreshIntervalMs = document.getElementById("incidents") ? 15000 : 5000;
const main = document.querySelector("main");
const staleBanner = document.getElementById("lost");
const reorderButton = document.getElementById("changed");
let latestPage = null; // the Document of the last successful fetch
let lastPointerTime = -Infinity; // of the last pointermove over main
let lastScrollTime = -Infinity;

main.addEventListener("pointermove", () => { lastPointerTime = performance.now(); });
main.addEventListener("pointerleave", () => { lastPointerTime = -Infinity; });
addEventListener("scroll", () => { lastScrollTime = performance.now(); });
reorderButton.addEventListener("click", () => {
  applyLatestPage(false);
});

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

// Pointer and scroll activity expires, so that an unattended display resumes reordering.
function isUserActive() {
  const now = performance.now();
  const hasRecentInput = now - lastPointerTime < 60000 || (scrollY > 0 && now - lastScrollTime < 300000);
  return hasRecentInput || isSelected(main) || main.querySelector(":focus") !== null;
}

// patchNode updates current to equal updated. It returns false if keepOrder made it skip a change.
function patchNode(current, updated, keepOrder) {
  if (current.isEqualNode(updated)) {
    return true;
  }
  if (current.nodeName !== updated.nodeName || current.nodeType !== Node.ELEMENT_NODE) {
    current.replaceWith(updated.cloneNode(true));
    return true;
  }
  for (const name of current.getAttributeNames()) {
    if (!updated.hasAttribute(name)) {
      current.removeAttribute(name);
    }
  }
  for (const {name, value} of updated.attributes) {
    if (current.getAttribute(name) !== value) {
      current.setAttribute(name, value);
    }
  }
  return current.hasAttribute("data-list") ? patchList(current, updated, keepOrder) : patchChildren(current, updated, keepOrder);
}

function patchChildren(current, updated, keepOrder) {
  const currentChildren = [...current.childNodes];
  let fullyPatched = true;
  updated.childNodes.forEach((child, i) => {
    if (i >= currentChildren.length) {
      current.append(child.cloneNode(true));
    } else if (!patchNode(currentChildren[i], child, keepOrder)) {
      fullyPatched = false;
    }
  });
  currentChildren.slice(updated.childNodes.length).forEach(surplusChild => surplusChild.remove());
  return fullyPatched;
}

function patchList(current, updated, keepOrder) {
  const updatedChildren = [...updated.children];
  const updatedIds = new Set(updatedChildren.map(child => child.id));
  const currentChildren = new Map([...current.children].map(child => [child.id, child]));
  currentChildren.forEach((child, id) => {
    if (updatedIds.has(id)) {
      return;
    }
    if (keepOrder && child.matches("tr:not([data-placeholder])")) {
      child.classList.add("outdated");
    } else {
      child.remove();
    }
  });
  let fullyPatched = true;
  let previous = null;
  for (const updatedChild of updatedChildren) {
    const existing = currentChildren.get(updatedChild.id);
    const child = existing ?? updatedChild.cloneNode(true);
    const successor = previous ? previous.nextElementSibling : current.firstElementChild;
    if (!existing || (!keepOrder && child !== successor)) {
      current.insertBefore(child, successor);
    }
    fullyPatched = patchNode(child, updatedChild, keepOrder) && fullyPatched;
    previous = child;
  }
  return fullyPatched && [...current.children].every((child, i) => child.id === updatedChildren[i]?.id);
}

// findScrollAnchor returns a visible row: the selected or focused one, else the hovered one, else the first.
function findScrollAnchor() {
  const selection = getSelection();
  const targetElement = selection.isCollapsed ? document.activeElement : selection.anchorNode.parentElement;
  const headerBottom = document.getElementById("top").getBoundingClientRect().bottom;
  const rows = [targetElement.closest("tbody tr"), main.querySelector("tbody tr:hover"), ...main.querySelectorAll("tbody tr")];
  return rows.find(row => {
    const rect = row?.getBoundingClientRect();
    return rect && rect.bottom > headerBottom && rect.top < innerHeight;
  });
}

function applyLatestPage(keepOrder) {
  const row = keepOrder ? findScrollAnchor() : undefined;
  const previousTop = row?.getBoundingClientRect().top;
  patchNode(document.getElementById("headline"), latestPage.getElementById("headline"), false);
  const focused = document.activeElement;
  reorderButton.hidden = patchNode(main, latestPage.querySelector("main"), keepOrder);
  if (!focused.isConnected || (focused === reorderButton && reorderButton.hidden)) {
    main.focus({preventScroll: true});
  }
  if (row?.isConnected) { // The rows above it may have changed height.
    const scrollDelta = row.getBoundingClientRect().top - previousTop;
    if (scrollDelta !== 0) {
      scrollBy(0, scrollDelta);
    }
  }
  document.title = latestPage.title;
}

async function fetchPage() {
  const response = await fetch(location.href, {signal: AbortSignal.timeout(10000)});
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  // A proxy's error page or login form can have any HTTP status, and the page of a removed check has 404.
  if (!page.querySelector("#top > #headline") || !page.querySelector("main[data-list]")) {
    throw new Error(`status ${response.status}`);
  }
  return page;
}

async function refreshPage() {
  try {
    latestPage = await fetchPage();
    applyLatestPage(isUserActive());
    staleBanner.hidden = true;
  } catch {
    staleBanner.textContent = `The monitor does not answer. This page is from ${document.querySelector("#headline time").textContent}.`;
    staleBanner.hidden = false;
    document.title = "No answer";
  }
  setTimeout(refreshPage, refreshIntervalMs);
}

setTimeout(refreshPage, refreshIntervalMs);
