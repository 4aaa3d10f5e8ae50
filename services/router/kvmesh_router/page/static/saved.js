// Values that outlive a reload. Named by the page's path, since one proxy may have several fleets behind it.

function shelf(area) {
  const fullName = (name) => `kvmesh ${location.pathname} ${name}`;
  // With site data blocked or full, the page works on and only forgets.
  const attempt = (action) => {
    try {
      return action(window[area]);
    } catch {
      return null;
    }
  };
  return {
    read: (name) => attempt((storage) => JSON.parse(storage.getItem(fullName(name)))),
    write: (name, value) => attempt((storage) => storage.setItem(fullName(name), JSON.stringify(value))),
    remove: (name) => attempt((storage) => storage.removeItem(fullName(name))),
  };
}

export const onDevice = shelf("localStorage");
export const inTab = shelf("sessionStorage");
